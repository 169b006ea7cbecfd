#include <cmath>

// (x - mean) / sqrt(variance + eps) * weight along each row.
void standardize(const float* __restrict x, const float* __restrict weight, float* __restrict out,
                 long rows, long cols, float eps) {
#pragma omp parallel for schedule(static)
    for (long r = 0; r < rows; ++r) {
        const float* row = x + r * cols;
        float sum = 0.f, squares = 0.f;
#pragma omp simd reduction(+ : sum)
        for (long c = 0; c < cols; ++c) sum += row[c];
        const float mean = sum / cols;
#pragma omp simd reduction(+ : squares)
        for (long c = 0; c < cols; ++c) squares += (row[c] - mean) * (row[c] - mean);
        const float scale = 1.f / std::sqrt(squares / cols + eps);
#pragma omp simd
        for (long c = 0; c < cols; ++c) out[r * cols + c] = (row[c] - mean) * scale * weight[c];
    }
}
