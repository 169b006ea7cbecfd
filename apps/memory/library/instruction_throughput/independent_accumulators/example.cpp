// out[r] = dot(a[r], b[r])
void row_dots(const float* __restrict a, const float* __restrict b, float* __restrict out, long rows, long cols) {
    constexpr int LANES = 64;
#pragma omp parallel for schedule(static)
    for (long r = 0; r < rows; ++r) {
        const float *u = a + r * cols, *v = b + r * cols;
        float part[LANES] = {}, sum = 0.f;
        long c = 0;
        for (; c + LANES <= cols; c += LANES) {
#pragma omp simd
            for (int k = 0; k < LANES; ++k) part[k] += u[c + k] * v[c + k];
        }
        for (; c < cols; ++c) sum += u[c] * v[c];
#pragma omp simd reduction(+ : sum)
        for (int k = 0; k < LANES; ++k) sum += part[k];
        out[r] = sum;
    }
}
