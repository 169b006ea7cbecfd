// Cumulative sums along rows of 32 floats, a thread for each row.  grid = ceil(rows / 128), block = 128
__device__ int slot(int row, int chunk) { return row * 8 + (chunk ^ (row & 7)); }

__global__ void short_cumsum(const float4* __restrict__ x, float4* __restrict__ out, long rows) {
    __shared__ float4 tile[128 * 8];
    const long first = blockIdx.x * 128L;
    const int count = (int)min(128L, rows - first);
    for (int i = threadIdx.x; i < count * 8; i += 128) tile[slot(i / 8, i % 8)] = x[first * 8 + i];
    __syncthreads();
    if (threadIdx.x < count) {
        float sum = 0.f;
#pragma unroll
        for (int chunk = 0; chunk < 8; ++chunk) {
            float4 v = tile[slot(threadIdx.x, chunk)];
            v.x += sum, v.y += v.x, v.z += v.y, v.w += v.z;
            sum = v.w;
            tile[slot(threadIdx.x, chunk)] = v;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count * 8; i += 128) out[first * 8 + i] = tile[slot(i / 8, i % 8)];
}
