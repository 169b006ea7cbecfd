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

// 16 bytes from global to shared memory, in the background.
INLINE void copy_soon(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" : : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}

INLINE void copies_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int LEFT> INLINE void copies_wait() { asm volatile("cp.async.wait_group %0;" : : "n"(LEFT) : "memory"); }

// What this thread wrote to shared memory becomes visible to the tensor cores, after the next barrier.
INLINE void warpgroup_publish() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// Keeps the compiler from moving a use of the sums across this point.
template <int N> INLINE void pin(float (&sums)[N][32]) {
#pragma unroll
  for (int i = 0; i < N * 32; ++i) asm volatile("" : "+f"(sums[i / 32][i % 32]) : : "memory");
}

template <int N> INLINE void warpgroup_begin(float (&sums)[N][32]) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

template <int N> INLINE void warpgroup_end(float (&sums)[N][32]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : : : "memory");
  pin(sums);
}

// d[64, 64] += a[64, 16] * b[16, 64] in float16. The halves of `place` locate b's two sets of 8 rows, in 16 bytes.
INLINE void warpgroup_multiply(float (&d)[32], const Pack<uint32_t, 4>& a, const void* b, uint32_t place) {
  const uint64_t descriptor = uint64_t(8) << 32 | (uint32_t(__cvta_generic_to_shared(b)) % (1 << 18) / 16 + place);
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "
      "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]),
        "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(descriptor));
}
