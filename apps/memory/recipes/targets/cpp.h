#include <math.h>
// The library's exp, log, tanh and erf do not vectorize. These have no branches, and err by a few units in the last place.
#define INLINE static inline __attribute__((always_inline))

// Unlike fmaxf, this keeps a NaN, as PyTorch does.
INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }
#pragma omp declare reduction(larger : float : omp_out = larger(omp_out, omp_in)) initializer(omp_priv = -INFINITY)

INLINE float smaller(float a, float b) { return (a < b) | (a != a) ? a : b; }
#pragma omp declare reduction(smaller : float : omp_out = smaller(omp_out, omp_in)) initializer(omp_priv = INFINITY)

INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

INLINE uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }

INLINE float from_half(uint16_t bits) {
  const float size = from_bits((bits & 0x7fffu) << 13) * 0x1p112f;
  return from_bits(to_bits(size) | (size >= 65536.0f ? 0x7f800000u : 0u) | (bits & 0x8000u) << 16);
}

INLINE uint16_t to_half(float x) {
  const uint32_t size = to_bits(x) & 0x7fffffff;
  const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
  const uint32_t finite = size < 0x38800000 ? subnormal : normal, beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (size >= 0x47800000 ? beyond : finite) | (to_bits(x) >> 16 & 0x8000);
}

INLINE uint16_t to_bfloat(float x) { return x != x ? 0x7fc0 : (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16; }

INLINE float rsqrt32(float x) { return 1.0f / sqrtf(x); }

// Fused even where the compiler is told not to fuse by itself.
INLINE float mad(float a, float b, float c) {
#ifdef FP_FAST_FMAF
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Results under 3e-38 are 0: subnormal arithmetic is slow.
INLINE float exp32(float x) {
  const float t = x < -86.5f ? -86.5f : x > 89.0f ? 89.0f : x;
  const float rounded = mad(t, 1.44269504f, 12582912.0f), n = rounded - 12582912.0f;
  const float r = mad(n, 2.12194440e-4f, mad(n, -0.693359375f, t));
  const float p = mad(mad(mad(mad(0.00139261818f, r, 0.00836317763f), r, 0.0416665546f), r, 0.16666577f), r, 0.5f);
  const float y = mad(mad(r * r, p, r), 2.0f, 2.0f) * from_bits((to_bits(rounded) + 126) << 23);
  return x < -86.5f ? 0.0f : y;
}

INLINE float log32(float x) {
  const uint32_t bits = to_bits(x < 0x1p-126f ? x * 0x1p24f : x);
  const int32_t n = int32_t(bits - 0x3f3504f3) >> 23;
  const float m = from_bits(bits - (uint32_t(n) << 23)), s = (m - 1.0f) / (m + 1.0f), q = s * s;
  const float series = 2.0f * s + s * q * (0.666666667f + q * (0.4f + q * (0.285714286f + q * 0.222222222f)));
  const float y = (float(n) - (x < 0x1p-126f ? 24.0f : 0.0f)) * 0.693147181f + series;
  const float special = x == 0.0f ? -INFINITY : x < 0.0f ? NAN : x;
  return (x > 0.0f) & (x < INFINITY) ? y : special;
}

INLINE float log1p32(float x) {
  const float u = 1.0f + x, y = log32(u) * (x / (u - 1.0f));
  return (u == 1.0f) | (u == INFINITY) ? x : y;
}

INLINE float tanh32(float x) {
  const float q = x * x, far = copysignf(1.0f - 2.0f / (exp32(2.0f * fabsf(x)) + 1.0f), x);
  const float p = -0.333333303f + q * (0.133329154f + q * (-0.0538739489f + q * (0.0211109591f - q * 0.00626911973f)));
  return q < 0.36f ? x + x * q * p : far;
}

INLINE float expm1_32(float x) {
  const float p = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x * (1.0f / 5040 + x * (1.0f / 40320))));
  const float near = x + x * x * (0.5f + x * (1.0f / 6 + x * p)), far = exp32(x) - 1.0f;
  return fabsf(x) < 0.5f ? near : far;
}

// Beyond 1, the polynomial is log(erfc).
INLINE float erf32(float x) {
  const float q = x * x, t = (q > 16.0f ? 4.0f : fabsf(x)) - 1.0f;
  const float p = -0.026854212f + q * (0.00518908742f + q * (-0.000801686429f + q * 7.87587508e-5f));
  const float near = x * (1.12837917f + q * (-0.376126267f + q * (0.112835947f + q * p)));
  const float u = 0.010077808f + t * (-0.00205430096f + t * (0.000320239568f + t * (-3.29608318e-5f + t * 1.63715145e-6f)));
  const float far = 1.0f - exp32(-1.84960551f + t * (-2.6389677f + t * (-0.843104742f + t * (-0.0415757404f + t * u))));
  return q < 1.0f ? near : copysignf(far, x);
}

// The polynomial is the log of the normal distribution's tail, which is taken as 0 beyond 6.
INLINE float gelu(float x) {
  const float t = fabsf(x);
  const float u = mad(mad(mad(mad(-2.73802505e-8f, t, 7.46064784e-7f), t, -8.84454518e-6f), t, 5.82967005e-5f), t, -2.06244817e-4f);
  const float p = mad(mad(mad(mad(u, t, 1.52774906e-5f), t, 0.00480725151f), t, -0.0363501181f), t, -0.318305773f);
  const float near = exp32(mad(mad(p, t, -0.797885035f), t, -0.693147168f)), tail = t > 6.0f ? 0.0f : near;
  return x * (x > 0.0f ? 1.0f - tail : tail);
}
