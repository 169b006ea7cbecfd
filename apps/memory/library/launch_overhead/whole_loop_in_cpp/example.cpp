#include <algorithm>

// h = gate[t] * h + (1 - gate[t]) * x[t] on [steps, width], where width = batch * features.
void gated_average(const float* __restrict x, const float* __restrict gate, const float* __restrict h0,
                   float* __restrict out, long steps, long width) {
    constexpr long STRIP = 256;
#pragma omp parallel for schedule(static) if (steps * width > 32768)
    for (long first = 0; first < width; first += STRIP) {
        const long count = std::min(STRIP, width - first);
        float h[STRIP];
        std::copy(h0 + first, h0 + first + count, h);
        for (long t = 0; t < steps; ++t) {
            const long at = t * width + first;
#pragma omp simd
            for (long i = 0; i < count; ++i) {
                h[i] = gate[at + i] * h[i] + (1.f - gate[at + i]) * x[at + i];
                out[at + i] = h[i];
            }
        }
    }
}
