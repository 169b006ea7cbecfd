#include <algorithm>
#include <cmath>

// Smooth L1 loss with beta = 1, averaged over n elements.
void smooth_l1(const float* __restrict x, const float* __restrict y, float* out, long n) {
    constexpr long CHUNK = 4096;
    double total = 0.;
#pragma omp parallel for schedule(static) reduction(+ : total) if (n > 32768)
    for (long first = 0; first < n; first += CHUNK) {
        const long end = std::min(n, first + CHUNK);
        float sum = 0.f;
#pragma omp simd reduction(+ : sum)
        for (long i = first; i < end; ++i) {
            const float d = std::fabs(x[i] - y[i]);
            sum += d < 1.f ? 0.5f * d * d : d - 0.5f;
        }
        total += sum;
    }
    *out = total / n;
}
