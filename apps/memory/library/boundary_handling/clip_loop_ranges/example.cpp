#include <algorithm>

// Depthwise conv1d of x[planes, L] with weight[C, K] at stride 1, where planes = N * C.
void depthwise(const float* __restrict x, const float* __restrict weight, const float* __restrict bias,
               float* __restrict out, long planes, long C, long L, long K, long pad, long dilation) {
    const long outputs = L + 2 * pad - dilation * (K - 1);
#pragma omp parallel for schedule(static)
    for (long p = 0; p < planes; ++p) {
        float* row = out + p * outputs;
        std::fill(row, row + outputs, bias[p % C]);
        for (long k = 0; k < K; ++k) {
            const long shift = k * dilation - pad;
            const long first = std::max(0L, -shift), end = std::min(outputs, L - shift);
            const float w = weight[p % C * K + k];
#pragma omp simd
            for (long o = first; o < end; ++o) row[o] += w * x[p * L + o + shift];
        }
    }
}
