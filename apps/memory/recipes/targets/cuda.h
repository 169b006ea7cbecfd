#define INLINE __device__ __forceinline__

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <int N, class T> INLINE Pack<T, N> load(const T* from, bool inside = true) {
  Pack<T, N> pack = {};
  if (inside) pack = *reinterpret_cast<const Pack<T, N>*>(from);
  return pack;
}

template <int N, class T> INLINE void store(T* to, const Pack<T, N>& pack) { *reinterpret_cast<Pack<T, N>*>(to) = pack; }

// Combines the values of THREADS neighbouring threads, and gives each the result. More than a warp is the whole block.
template <int THREADS, float (*combine)(float, float)> INLINE float across(float value) {
  for (int apart = (THREADS < 32 ? THREADS : 32) / 2; apart; apart /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, apart));
  if constexpr (THREADS > 32) {
    __shared__ float warps[THREADS / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = across<THREADS / 32, combine>(warps[threadIdx.x % (THREADS / 32)]);
  }
  return value;
}

// Unlike fmaxf, this keeps a NaN, as PyTorch does.
INLINE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

INLINE float smaller(float a, float b) { return -larger(-a, -b); }

INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }

INLINE uint32_t to_bits(float x) { return __float_as_uint(x); }

INLINE float from_half(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE uint16_t to_half(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE uint16_t to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return x != x ? 0x7fc0 : (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16;
#endif
}

INLINE float rsqrt32(float x) { return rsqrtf(x); }

INLINE float exp32(float x) { return expf(x); }

INLINE float expm1_32(float x) { return expm1f(x); }

INLINE float log32(float x) { return logf(x); }

INLINE float log1p32(float x) { return log1pf(x); }

INLINE float tanh32(float x) { return tanhf(x); }

INLINE float erf32(float x) { return erff(x); }

INLINE float gelu(float x) { return 0.5f * x * (1.0f + erf32(0.707106781f * x)); }

// Writes to the same place in the shared memory of another block of the cluster.
INLINE void cluster_store(float* place, int block, float value) {
  uint32_t address = __cvta_generic_to_shared(place);
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  asm volatile("st.shared::cluster.f32 [%0], %1;" : : "r"(address), "f"(value) : "memory");
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" : : : "memory"); }

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" : : : "memory"); }
