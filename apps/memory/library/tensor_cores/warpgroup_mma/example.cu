// c = a[M, K] @ b[N, K].T in float32, with K a multiple of 8.  grid = (ceil(M / 64), ceil(N / 32)), block = 128
#include <cuda_fp16.h>
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

__device__ uint64_t describe(const void* tile) {
    const uint64_t address = __cvta_generic_to_shared(tile) & 0x3ffff;
    return address >> 4 | 1UL << 16 | (1024UL >> 4) << 32 | 1UL << 62;  // Start, unused, group stride, swizzle.
}

__device__ __forceinline__ void multiply_tile(float (&d)[16], uint64_t a, uint64_t b) {
    asm volatile("wgmma.fence.sync.aligned;" : FOUR(0), FOUR(4), FOUR(8), FOUR(12) :: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k)  // After the descriptors: accumulate, the signs of A and B, and no transposes.
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                     "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                     : FOUR(0), FOUR(4), FOUR(8), FOUR(12) : "l"(a + 2 * k), "l"(b + 2 * k) : "memory");
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : FOUR(0), FOUR(4), FOUR(8), FOUR(12) :: "memory");
}

__device__ void fill(uint4* tile, int rows, const half* x, long first, int limit, int k0, int K) {
    for (int i = threadIdx.x; i < rows * 8; i += 128) {
        const int r = i / 8, k = k0 + i % 8 * 8;
        const uint4* chunk = reinterpret_cast<const uint4*>(x + (first + r) * K + k);
        tile[r * 8 + (i % 8 ^ r % 8)] = first + r < limit && k < K ? *chunk : make_uint4(0, 0, 0, 0);
    }
}

__global__ void __launch_bounds__(128) product(const half* a, const half* b, float* c, int M, int N, int K) {
    __shared__ __align__(1024) uint4 as[64 * 8];
    __shared__ __align__(1024) uint4 bs[32 * 8];
    const long row0 = blockIdx.x * 64L, col0 = blockIdx.y * 32L;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float d[16] = {};
    for (int k0 = 0; k0 < K; k0 += 64) {
        fill(as, 64, a, row0, M, k0, K);
        fill(bs, 32, b, col0, N, k0, K);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        multiply_tile(d, describe(as), describe(bs));
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const long row = row0 + warp * 16 + lane / 4 + i % 4 / 2 * 8, col = col0 + i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (row < M && col < N) c[row * N + col] = d[i];
    }
}
