// out[i, j] = sum over k of |a[i, k] - b[j, k]|.  grid = (ceil(M / 64), ceil(N / 64)), block = 256
__global__ void l1_distances(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ out,
                             int M, int N, int K) {
    __shared__ __align__(16) float as[16][68], bs[16][68];
    const long row0 = blockIdx.x * 64L, col0 = blockIdx.y * 64L;
    const int y = threadIdx.x / 16 * 4, x = threadIdx.x % 16 * 4;
    float sum[4][4] = {};
    for (int k0 = 0; k0 < K; k0 += 16) {
        for (int i = threadIdx.x; i < 64 * 16; i += 256) {
            const int r = i / 16, k = i % 16;
            as[k][r] = row0 + r < M && k0 + k < K ? a[(row0 + r) * K + k0 + k] : 0.f;
            bs[k][r] = col0 + r < N && k0 + k < K ? b[(col0 + r) * K + k0 + k] : 0.f;
        }
        __syncthreads();
#pragma unroll
        for (int k = 0; k < 16; ++k) {
            const float4 p = *reinterpret_cast<float4*>(&as[k][y]), q = *reinterpret_cast<float4*>(&bs[k][x]);
            const float u[4] = {p.x, p.y, p.z, p.w}, v[4] = {q.x, q.y, q.z, q.w};
#pragma unroll
            for (int i = 0; i < 16; ++i) sum[i / 4][i % 4] += fabsf(u[i / 4] - v[i % 4]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const long row = row0 + y + i / 4, col = col0 + x + i % 4;
        if (row < M && col < N) out[row * N + col] = sum[i / 4][i % 4];
    }
}
