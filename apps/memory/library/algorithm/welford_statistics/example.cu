// Mean and biased variance of each row.  grid = rows, block = 256
struct Moments { float count, mean, m2; };

__device__ Moments merge(Moments a, Moments b) {
    const float count = a.count + b.count, d = b.mean - a.mean, share = count > 0.f ? b.count / count : 0.f;
    return {count, a.mean + d * share, a.m2 + b.m2 + d * d * a.count * share};
}

__global__ void moments(const float* __restrict__ x, float* mean, float* variance, long cols) {
    __shared__ Moments part[8];
    x += blockIdx.x * cols;
    Moments m = {0.f, 0.f, 0.f};
#pragma unroll 4
    for (long c = threadIdx.x; c < cols; c += 256) {
        const float v = x[c], d = v - m.mean;
        m.count += 1.f;
        m.mean += __fdividef(d, m.count);
        m.m2 += d * (v - m.mean);
    }
    for (int d = 16; d; d /= 2) {
        auto other = [d](float v) { return __shfl_xor_sync(~0u, v, d); };
        m = merge(m, {other(m.count), other(m.mean), other(m.m2)});
    }
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = m;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int w = 1; w < 8; ++w) m = merge(m, part[w]);
        mean[blockIdx.x] = m.mean;
        variance[blockIdx.x] = m.m2 / m.count;
    }
}
