// K x K average pool that does not count padding.  grid = (N * C, ceil(OH * OW / 256)), block = 256
constexpr int K = 3, STRIDE = 2, PAD = 1;

template <bool CHECKED>
__device__ float window(const float* __restrict__ plane, int top, int left, int H, int W) {
    float sum = 0.f;
    int count = 0;
#pragma unroll
    for (int k = 0; k < K * K; ++k) {
        const int h = top + k / K, w = left + k % K;
        if (!CHECKED || ((unsigned)h < (unsigned)H && (unsigned)w < (unsigned)W)) sum += plane[h * W + w], ++count;
    }
    return CHECKED ? sum / count : sum * (1.f / (K * K));
}

__global__ void average_pool(const float* __restrict__ x, float* __restrict__ out, int H, int W, int OH, int OW) {
    const int i = blockIdx.y * 256 + threadIdx.x;
    if (i >= OH * OW) return;
    const int top = i / OW * STRIDE - PAD, left = i % OW * STRIDE - PAD;
    const float* plane = x + (long)blockIdx.x * H * W;
    const bool inside = top >= 0 && left >= 0 && top + K <= H && left + K <= W;
    out[(long)blockIdx.x * OH * OW + i] =
        inside ? window<false>(plane, top, left, H, W) : window<true>(plane, top, left, H, W);
}
