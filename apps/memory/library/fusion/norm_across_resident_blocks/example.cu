// RMS norm of each sample, read once. `sums` and `counts` hold a zero for each sample.
// grid = ceil(length / 256), no more than can be resident; block = 256
__global__ void normalize(const float* __restrict__ x, float* out, float* sums, int* counts, int samples, int length) {
    __shared__ float scale;
    const int i = blockIdx.x * 256 + threadIdx.x;
    float held = 0.f;
    for (int s = 0; s <= samples; ++s) {
        float fresh = 0.f;
        if (s < samples) {
            if (i < length) fresh = x[(long)s * length + i];  // A real producer computes its tile here.
            float sum = fresh * fresh;
            for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
            if (threadIdx.x % 32 == 0) {
                atomicAdd(sums + s, sum);
                __threadfence();
                atomicAdd(counts + s, 1);
            }
        }
        if (s > 0) {  // By now the other blocks have most likely finished the sample before.
            if (threadIdx.x == 0) {
                const long long deadline = clock64() + 2000000000LL;
                while (*(volatile int*)(counts + s - 1) < 8 * (int)gridDim.x)
                    if (clock64() > deadline) __trap();
                __threadfence();
                scale = rsqrtf(*(volatile float*)(sums + s - 1) / length);
            }
            __syncthreads();
            if (i < length) out[(s - 1L) * length + i] = held * scale;
            __syncthreads();
        }
        held = fresh;
    }
}
