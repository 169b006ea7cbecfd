// max_pool2d(hardswish(y + bias), 2) on [N, C, H, W].  grid = (N * C, ceil((H / 2) * (W / 2) / 256)), block = 256
__device__ float hardswish(float v) { return v * __saturatef(v * (1.f / 6) + 0.5f); }

__global__ void activate_and_pool(const float* __restrict__ y, const float* __restrict__ bias,
                                  float* __restrict__ out, int C, int H, int W) {
    const int width = W / 2, area = H / 2 * width, i = blockIdx.y * 256 + threadIdx.x;
    if (i >= area) return;
    const float* corner = y + (long)blockIdx.x * H * W + i / width * 2 * W + i % width * 2;
    const float shift = bias[blockIdx.x % C];
    float best = -INFINITY;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const float v = hardswish(corner[k / 2 * W + k % 2] + shift);
        if (v > best || v != v) best = v;
    }
    out[(long)blockIdx.x * area + i] = best;
}
