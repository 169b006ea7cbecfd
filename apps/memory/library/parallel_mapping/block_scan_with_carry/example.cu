// Cumulative sum along each row.  grid = rows, block = 256
__global__ void cumsum(const float* __restrict__ x, float* __restrict__ out, int cols) {
    __shared__ float totals[8];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    x += blockIdx.x * (long)cols, out += blockIdx.x * (long)cols;
    float carry = 0.f;
    for (int tile = 0; tile < cols; tile += 1024) {
        const int first = tile + 4 * threadIdx.x;
        float v[4], running = 0.f;
#pragma unroll
        for (int k = 0; k < 4; ++k) v[k] = running += first + k < cols ? x[first + k] : 0.f;
        for (int d = 1; d < 32; d *= 2) {
            const float earlier = __shfl_up_sync(~0u, running, d);
            if (lane >= d) running += earlier;
        }
        if (lane == 31) totals[warp] = running;
        float before = __shfl_up_sync(~0u, running, 1), whole = 0.f;
        if (lane == 0) before = 0.f;
        __syncthreads();
        for (int w = 0; w < 8; ++w) {
            if (w == warp) before += whole;
            whole += totals[w];
        }
#pragma unroll
        for (int k = 0; k < 4; ++k)
            if (first + k < cols) out[first + k] = carry + (before + v[k]);
        carry += whole;
        __syncthreads();
    }
}
