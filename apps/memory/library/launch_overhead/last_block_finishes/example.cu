// Sum of n floats.  `tickets` starts at zero and returns to zero.  grid = up to 4 * multiprocessors, block = 256
__device__ float block_sum(float v) {
    __shared__ float part[8];
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = v;
    __syncthreads();
    return part[0] + part[1] + part[2] + part[3] + part[4] + part[5] + part[6] + part[7];
}

__global__ void total(const float* __restrict__ x, volatile float* partial, unsigned* tickets, float* out, long n) {
    __shared__ bool last;
    float sum = 0.f;
#pragma unroll 4
    for (long i = blockIdx.x * 256L + threadIdx.x; i < n; i += gridDim.x * 256L) sum += x[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = sum;
        __threadfence();
        last = atomicInc(tickets, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();  // This also frees block_sum's buffer for its second use.
    if (!last) return;
    sum = 0.f;
    for (int b = threadIdx.x; b < gridDim.x; b += 256) sum += partial[b];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *out = sum;
}
