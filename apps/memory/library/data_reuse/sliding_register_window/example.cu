// Depthwise 3 x 3 convolution with padding 1.  grid = (N * C, ceil(ceil(H / STRIP) * W / 128)), block = 128
constexpr int STRIP = 8;

__global__ void depthwise(const float* __restrict__ x, const float* __restrict__ weight, float* __restrict__ out,
                          int C, int H, int W) {
    const int t = blockIdx.y * 128 + threadIdx.x, col = t % W, top = t / W * STRIP;
    if (top >= H) return;
    const long plane = (long)blockIdx.x * H * W;
    float w[9], sum[STRIP] = {};
#pragma unroll
    for (int k = 0; k < 9; ++k) w[k] = weight[blockIdx.x % C * 9 + k];
#pragma unroll
    for (int r = 0; r < STRIP + 2; ++r) {
        const int h = top + r - 1;
        const bool inside = h >= 0 && h < H;
        const long at = plane + h * W + col;
        const float left = inside && col > 0 ? x[at - 1] : 0.f;
        const float middle = inside ? x[at] : 0.f;
        const float right = inside && col + 1 < W ? x[at + 1] : 0.f;
#pragma unroll
        for (int k = 0; k < 3; ++k)
            if (r - k >= 0 && r - k < STRIP)
                sum[r - k] += w[3 * k] * left + w[3 * k + 1] * middle + w[3 * k + 2] * right;
    }
#pragma unroll
    for (int r = 0; r < STRIP; ++r)
        if (top + r < H) out[plane + (top + r) * W + col] = sum[r];
}
