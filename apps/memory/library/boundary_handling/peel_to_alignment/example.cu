// Sum of the magnitudes in each row, for any cols and any alignment.  grid = ceil(rows / 8), block = 256
__global__ void row_l1(const float* __restrict__ x, float* __restrict__ out, long rows, int cols) {
    const long r = blockIdx.x * 8L + threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    if (r >= rows) return;
    const float* row = x + r * cols;
    const int head = min(cols, (int)(-reinterpret_cast<uintptr_t>(row) % 16 / 4));
    const int vectors = (cols - head) / 4, tail = head + 4 * vectors;
    float sum = lane < head ? fabsf(row[lane]) : 0.f;
#pragma unroll 4
    for (int i = lane; i < vectors; i += 32) {
        const float4 v = reinterpret_cast<const float4*>(row + head)[i];
        sum += fabsf(v.x) + fabsf(v.y) + fabsf(v.z) + fabsf(v.w);
    }
    if (tail + lane < cols) sum += fabsf(row[tail + lane]);
    for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
    if (lane == 0) out[r] = sum;
}
