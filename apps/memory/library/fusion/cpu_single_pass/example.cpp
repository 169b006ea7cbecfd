// y = hardswish(y + bias[channel]) * scale + residual, in place on [planes, pixels], where planes = N * C.
static inline float hardswish(float v) {
    const float gate = v * (1.f / 6) + 0.5f;
    return v * (gate < 0.f ? 0.f : gate > 1.f ? 1.f : gate);
}

void finish(float* __restrict y, const float* __restrict bias, const float* __restrict residual,
            long planes, long C, long pixels, float scale) {
#pragma omp parallel for schedule(static) if (planes * pixels > 32768)
    for (long p = 0; p < planes; ++p) {
        const float shift = bias[p % C];
#pragma omp simd
        for (long i = p * pixels; i < (p + 1) * pixels; ++i) y[i] = hardswish(y[i] + shift) * scale + residual[i];
    }
}
