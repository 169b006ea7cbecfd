// [batch, rows, cols] -> [batch, cols, rows].  grid = batch * ceil(rows / 32) * ceil(cols / 32), block = (32, 8)
__global__ void transpose(const float* __restrict__ x, float* __restrict__ out, int rows, int cols) {
    __shared__ float tile[32][33];
    const int across = (cols + 31) / 32, down = (rows + 31) / 32;
    const int col0 = blockIdx.x % across * 32, row0 = blockIdx.x / across % down * 32;
    const long base = (long)(blockIdx.x / across / down) * rows * cols;
    const int lane = threadIdx.x;
#pragma unroll
    for (int step = 0; step < 32; step += 8) {
        const int y = step + threadIdx.y;
        if (row0 + y < rows && col0 + lane < cols) tile[y][lane] = x[base + (long)(row0 + y) * cols + col0 + lane];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < 32; step += 8) {
        const int y = step + threadIdx.y;
        if (col0 + y < cols && row0 + lane < rows) out[base + (long)(col0 + y) * rows + row0 + lane] = tile[lane][y];
    }
}
