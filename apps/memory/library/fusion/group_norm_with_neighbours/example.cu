// silu(group_norm(x)) on [N, groups * channels, pixels].  grid = N * groups, block = 512
__device__ float block_sum(float v) {
    __shared__ float part[16];
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    __syncthreads();  // The previous sum has been read.
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = v;
    __syncthreads();
    v = 0.f;
    for (int w = 0; w < 16; ++w) v += part[w];
    return v;
}

__global__ void group_norm_silu(const float* __restrict__ x, const float* __restrict__ weight,
                                const float* __restrict__ bias, float* __restrict__ out,
                                int groups, int channels, int pixels, float eps) {
    const int size = channels * pixels, first = blockIdx.x % groups * channels;
    x += (long)blockIdx.x * size, out += (long)blockIdx.x * size;
    const float shift = block_sum(x[(long)threadIdx.x * size / 512]) / 512;
    float sum = 0.f, squares = 0.f;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += 512) {
        const float d = x[i] - shift;
        sum += d, squares += d * d;
    }
    const float offset = block_sum(sum) / size;
    const float scale = rsqrtf(fmaxf(block_sum(squares) / size - offset * offset, 0.f) + eps);
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += 512) {
        const int c = first + i / pixels;
        const float v = (x[i] - shift - offset) * scale * weight[c] + bias[c];
        out[i] = __fdividef(v, 1.f + __expf(-v));
    }
}
