#include <algorithm>

// Cumulative sum along the middle axis of [outer, rows, cols].
void cumsum_middle(const float* __restrict x, float* __restrict out, long outer, long rows, long cols) {
    constexpr long STRIP = 512;
#pragma omp parallel for collapse(2) schedule(static)
    for (long o = 0; o < outer; ++o)
        for (long first = 0; first < cols; first += STRIP) {
            const long width = std::min(STRIP, cols - first);
            float sum[STRIP] = {};
            for (long r = 0; r < rows; ++r) {
                const long at = (o * rows + r) * cols + first;
#pragma omp simd
                for (long c = 0; c < width; ++c) {
                    sum[c] += x[at + c];
                    out[at + c] = sum[c];
                }
            }
        }
}
