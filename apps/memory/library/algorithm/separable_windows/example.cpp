#include <algorithm>
#include <vector>

// K x K average pool of [planes, H, W] at stride 1, with no padding.
void box_filter(const float* __restrict x, float* __restrict out, long planes, long H, long W, long K) {
    const long height = H - K + 1, width = W - K + 1;
    const float scale = 1.f / (K * K);
#pragma omp parallel
    {
        std::vector<float> scratch(W);
        float* __restrict columns = scratch.data();
#pragma omp for collapse(2) schedule(static)
        for (long p = 0; p < planes; ++p)
            for (long h = 0; h < height; ++h) {
                const float* top = x + (p * H + h) * W;
                float* row = out + (p * height + h) * width;
                std::copy(top, top + W, columns);
                for (long k = 1; k < K; ++k)
                    for (long w = 0; w < W; ++w) columns[w] += top[k * W + w];
                std::fill(row, row + width, 0.f);
                for (long k = 0; k < K; ++k)
                    for (long w = 0; w < width; ++w) row[w] += scale * columns[w + k];
            }
    }
}
