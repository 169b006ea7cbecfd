// out[ROWS, N] = x[ROWS, K] @ weight[N, K].T + bias, with K = 4 * vectors.  grid = ceil(N / 4), block = 128
constexpr int ROWS = 4;

__global__ void skinny_linear(const float4* __restrict__ x, const float4* __restrict__ weight,
                              const float* __restrict__ bias, float* __restrict__ out, int N, int vectors) {
    const long n = blockIdx.x * 4L + threadIdx.x / 32;
    if (n >= N) return;
    float sum[ROWS] = {};
#pragma unroll 4
    for (int k = threadIdx.x % 32; k < vectors; k += 32) {
        const float4 w = weight[n * vectors + k];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const float4 v = x[r * vectors + k];
            sum[r] += w.x * v.x + w.y * v.y + w.z * v.z + w.w * v.w;
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        for (int d = 16; d; d /= 2) sum[r] += __shfl_xor_sync(~0u, sum[r], d);
        if (threadIdx.x % 32 == 0) out[r * N + n] = sum[r] + bias[n];
    }
}
