// Softmax along long rows.  grid = rows, block = 512
__device__ void merge(float& top, float& sum, float other_top, float other_sum) {
    const float higher = fmaxf(top, other_top);
    sum = sum * __expf(top - higher) + other_sum * __expf(other_top - higher);
    top = higher;
}

__global__ void softmax(const float* __restrict__ x, float* __restrict__ out, int cols) {
    __shared__ float tops[16], sums[16];
    x += blockIdx.x * (long)cols, out += blockIdx.x * (long)cols;
    float top = -3.402823466e38f, sum = 0.f;
    for (int first = threadIdx.x; first < cols; first += 4 * 512) {
        float v[4], higher = top;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            v[k] = first + k * 512 < cols ? x[first + k * 512] : -INFINITY;
            higher = fmaxf(higher, v[k]);
        }
        sum *= __expf(top - higher);
        top = higher;
#pragma unroll
        for (int k = 0; k < 4; ++k) sum += __expf(v[k] - top);
    }
    for (int d = 16; d; d /= 2) merge(top, sum, __shfl_xor_sync(~0u, top, d), __shfl_xor_sync(~0u, sum, d));
    if (threadIdx.x % 32 == 0) tops[threadIdx.x / 32] = top, sums[threadIdx.x / 32] = sum;
    __syncthreads();
    top = tops[0], sum = sums[0];
    for (int w = 1; w < 16; ++w) merge(top, sum, tops[w], sums[w]);
    const float scale = 1.f / sum;
#pragma unroll 4
    for (int c = threadIdx.x; c < cols; c += 512) out[c] = __expf(x[c] - top) * scale;
}
