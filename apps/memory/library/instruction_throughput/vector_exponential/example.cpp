#include <cmath>
#include <cstring>

// Relative error under 1e-6 on [-87, 88]; 0 below that range and infinity above it.
static inline float exponential(float x) {
    const float clamped = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    const float shifted = clamped * 1.44269504f + 12582912.f;  // The low bits now hold n.
    const float n = shifted - 12582912.f;
    const float r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    const float p = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    uint32_t bits;
    std::memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    float power;
    std::memcpy(&power, &bits, 4);
    return x < -87.f ? 0.f : x > 88.f ? INFINITY : p * power;
}

void silu(const float* __restrict x, float* __restrict out, long n) {
#pragma omp parallel for simd schedule(static) if (parallel : n > 16384)
    for (long i = 0; i < n; ++i) out[i] = x[i] / (1.f + exponential(-x[i]));
}
