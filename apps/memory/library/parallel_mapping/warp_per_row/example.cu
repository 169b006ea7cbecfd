// out = x / max(norm of x's row, eps).  grid = ceil(rows / 8), block = 256
__device__ float warp_sum(float v) {
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    return v;
}

__global__ void normalize(const float* __restrict__ x, float* __restrict__ out, long rows, int cols, float eps) {
    const long row = blockIdx.x * 8L + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (row >= rows) return;
    x += row * cols, out += row * cols;
    float squares = 0.f;
#pragma unroll 4
    for (int c = lane; c < cols; c += 32) squares += x[c] * x[c];
    const float scale = 1.f / fmaxf(sqrtf(warp_sum(squares)), eps);
    for (int c = lane; c < cols; c += 32) out[c] = x[c] * scale;
}
