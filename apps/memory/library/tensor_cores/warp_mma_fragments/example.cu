// c = a[M, K] @ b[N, K].T in float32, with K a multiple of 8.  grid = (ceil(M / 64), ceil(N / 64)), block = 128
#include <cuda_fp16.h>

__device__ void load_block(unsigned (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}

__device__ void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__global__ void product(const half* __restrict__ a, const half* __restrict__ b, float* c, int M, int N, int K) {
    __shared__ uint4 as[64][5], bs[64][5];  // Four chunks of eight values, and one of padding.
    const long row0 = blockIdx.x * 64L, col0 = blockIdx.y * 64L;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint4 zero = make_uint4(0, 0, 0, 0);
    float sum[8][4] = {};
    for (int k0 = 0; k0 < K; k0 += 32) {
        for (int i = threadIdx.x; i < 256; i += 128) {
            const int r = i / 4, k = k0 + i % 4 * 8;
            as[r][i % 4] = row0 + r < M && k < K ? *reinterpret_cast<const uint4*>(a + (row0 + r) * K + k) : zero;
            bs[r][i % 4] = col0 + r < N && k < K ? *reinterpret_cast<const uint4*>(b + (col0 + r) * K + k) : zero;
        }
        __syncthreads();
#pragma unroll
        for (int chunk = 0; chunk < 4; chunk += 2) {
            unsigned left[4], right[4];
            load_block(left, &as[warp * 16 + lane % 16][chunk + lane / 16]);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                load_block(right, &bs[j * 16 + lane % 16][chunk + lane / 16]);
                mma(sum[2 * j], left, right[0], right[2]);
                mma(sum[2 * j + 1], left, right[1], right[3]);
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        const long row = row0 + warp * 16 + lane / 4 + i % 4 / 2 * 8, col = col0 + i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (row < M && col < N) c[row * N + col] = sum[i / 4][i % 4];
    }
}
