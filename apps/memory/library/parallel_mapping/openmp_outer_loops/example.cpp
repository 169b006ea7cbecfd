// 2 x 2 average pool of [planes, H, W], where planes = N * C.
void average_pool(const float* __restrict x, float* __restrict out, long planes, long H, long W) {
    const long height = H / 2, width = W / 2;
#pragma omp parallel for collapse(2) schedule(static) if (planes * H * W > 32768)
    for (long p = 0; p < planes; ++p) {
        for (long h = 0; h < height; ++h) {
            const float* upper = x + (p * H + 2 * h) * W;
            const float* lower = upper + W;
            float* row = out + (p * height + h) * width;
#pragma omp simd
            for (long w = 0; w < width; ++w)
                row[w] = 0.25f * (upper[2 * w] + upper[2 * w + 1] + lower[2 * w] + lower[2 * w + 1]);
        }
    }
}
