// Depthwise K x K convolution with "same" padding.  grid = (N * C, ceil(H / 32), ceil(W / 32)), block = (32, 8)
constexpr int K = 5, SPAN = 32 + K - 1;

__global__ void depthwise(const float* __restrict__ x, const float* __restrict__ weight, float* __restrict__ out,
                          int C, int H, int W) {
    __shared__ float tile[SPAN][SPAN], taps[K * K];
    const long plane = (long)blockIdx.x * H * W;
    const int top = blockIdx.y * 32, left = blockIdx.z * 32, t = threadIdx.y * 32 + threadIdx.x;
    if (t < K * K) taps[t] = weight[blockIdx.x % C * K * K + t];
    for (int i = t; i < SPAN * SPAN; i += 256) {
        const int h = top + i / SPAN - K / 2, w = left + i % SPAN - K / 2;
        tile[i / SPAN][i % SPAN] = h >= 0 && h < H && w >= 0 && w < W ? x[plane + h * W + w] : 0.f;
    }
    __syncthreads();
    float sum[4] = {};
#pragma unroll
    for (int k = 0; k < K * K; ++k) {
#pragma unroll
        for (int r = 0; r < 4; ++r) sum[r] += taps[k] * tile[threadIdx.y * 4 + r + k / K][threadIdx.x + k % K];
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        const int h = top + threadIdx.y * 4 + r, w = left + threadIdx.x;
        if (h < H && w < W) out[plane + h * W + w] = sum[r];
    }
}
