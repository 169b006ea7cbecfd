INLINE float plus(float a, float b) { return a + b; }

INLINE float clamp(float x, float low, float high) { return smaller(larger(x, low), high); }

INLINE float binade(float x) { return from_bits(to_bits(x) & 0x7f800000); }

INLINE float from_bfloat(uint16_t bits) { return from_bits(uint32_t(bits) << 16); }

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exp32(-x)); }

INLINE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// tanh(log(1 + e)) is n / (n + 2), which has reached 1 long before e overflows.
INLINE float mish(float x) {
  const float e = exp32(smaller(x, 20.0f)), n = e * (e + 2.0f);
  return x * (n / (n + 2.0f));
}
