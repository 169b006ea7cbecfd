// Reflection padding of [planes, H, W], with pad < min(H, W).
// grid = (planes, ceil((H + 2 * pad) * (W + 2 * pad) / 1024)), block = 256
__device__ int reflect(int i, int size) {
    i = abs(i);
    return min(i, 2 * (size - 1) - i);
}

__global__ void reflection_pad(const float* __restrict__ x, float* __restrict__ out, int H, int W, int pad) {
    const int width = W + 2 * pad, area = (H + 2 * pad) * width;
    x += (long)blockIdx.x * H * W;
    out += (long)blockIdx.x * area;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const int i = blockIdx.y * 1024 + k * 256 + threadIdx.x;
        if (i < area) out[i] = x[reflect(i / width - pad, H) * W + reflect(i % width - pad, W)];
    }
}
