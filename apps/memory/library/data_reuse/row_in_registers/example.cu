// Layer norm with a warp for each row, cols <= 32 * PER_LANE.  grid = ceil(rows / 4), block = 128
constexpr int PER_LANE = 16;

__device__ float warp_sum(float v) {
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    return v;
}

__global__ void layer_norm(const float* __restrict__ x, const float* __restrict__ weight,
                           const float* __restrict__ bias, float* __restrict__ out, long rows, int cols, float eps) {
    const long row = blockIdx.x * 4L + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (row >= rows) return;
    float v[PER_LANE], sum = 0.f, squares = 0.f;
#pragma unroll
    for (int k = 0; k < PER_LANE; ++k) {
        v[k] = k * 32 + lane < cols ? x[row * cols + k * 32 + lane] : 0.f;
        sum += v[k];
    }
    const float mean = warp_sum(sum) / cols;
#pragma unroll
    for (int k = 0; k < PER_LANE; ++k) {
        v[k] = k * 32 + lane < cols ? v[k] - mean : 0.f;
        squares += v[k] * v[k];
    }
    const float scale = rsqrtf(warp_sum(squares) / cols + eps);
#pragma unroll
    for (int k = 0; k < PER_LANE; ++k) {
        const int c = k * 32 + lane;
        if (c < cols) out[row * cols + c] = v[k] * scale * weight[c] + bias[c];
    }
}
