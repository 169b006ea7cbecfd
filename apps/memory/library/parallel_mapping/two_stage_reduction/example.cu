// Mean squared error.  partial_sums: grid = 4 * multiprocessors, block = 256.  finish: grid = 1, block = 256
__device__ double block_sum(double v) {
    __shared__ double part[8];
    for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = v;
    __syncthreads();
    v = 0.;
    for (int w = 0; w < 8; ++w) v += part[w];
    return v;
}

__global__ void partial_sums(const float* __restrict__ x, const float* __restrict__ y, double* partial, long n) {
    float sum = 0.f;
#pragma unroll 4
    for (long i = blockIdx.x * 256L + threadIdx.x; i < n; i += gridDim.x * 256L) sum += (x[i] - y[i]) * (x[i] - y[i]);
    const double total = block_sum(sum);
    if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

__global__ void finish(const double* partial, float* out, int blocks, long n) {
    double sum = 0.;
    for (int i = threadIdx.x; i < blocks; i += 256) sum += partial[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *out = sum / n;
}
