// Index of the first maximum of each row.  grid = ceil(rows / 8), block = 256
__device__ void keep_better(float& best, int& at, float value, int index) {
    const bool tie = value == best || (value != value && best != best);
    if (tie ? index < at : value > best || value != value) best = value, at = index;
}

__global__ void argmax(const float* __restrict__ x, long* __restrict__ out, long rows, int cols) {
    const long row = blockIdx.x * 8L + threadIdx.x / 32;
    if (row >= rows) return;
    float best = -INFINITY;
    int at = 0x7fffffff;
#pragma unroll 4
    for (int c = threadIdx.x % 32; c < cols; c += 32) keep_better(best, at, x[row * cols + c], c);
    for (int d = 16; d; d /= 2) {
        const float value = __shfl_xor_sync(~0u, best, d);
        const int index = __shfl_xor_sync(~0u, at, d);
        keep_better(best, at, value, index);
    }
    if (threadIdx.x % 32 == 0) out[row] = at;
}
