#include <cstring>

static inline float widen(uint16_t half) {
    const uint32_t bits = uint32_t(half) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}

static inline uint16_t narrow(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// out = x + alpha * y in bfloat16.
void scaled_add(const uint16_t* __restrict x, const uint16_t* __restrict y, uint16_t* __restrict out,
                long n, float alpha) {
#pragma omp parallel for simd schedule(static) if (parallel : n > 32768)
    for (long i = 0; i < n; ++i) out[i] = narrow(widen(x[i]) + alpha * widen(y[i]));
}
