// Counts of ids in [0, bins), added into a zeroed `counts`.
// grid = 4 * multiprocessors, block = 256, shared = 4 * bins
__global__ void bincount(const long* __restrict__ ids, unsigned long long* counts, long n, int bins) {
    extern __shared__ unsigned local[];
    for (int b = threadIdx.x; b < bins; b += 256) local[b] = 0;
    __syncthreads();
    for (long i = blockIdx.x * 256L + threadIdx.x; i < n; i += gridDim.x * 256L) {
        const long id = ids[i];
        if (id >= 0 && id < bins) atomicAdd(&local[id], 1u);
    }
    __syncthreads();
    for (int b = threadIdx.x; b < bins; b += 256) {
        if (local[b]) atomicAdd(&counts[b], (unsigned long long)local[b]);
    }
}
