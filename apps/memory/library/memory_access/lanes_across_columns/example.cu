// out[o, c] = sum over r of x[o, r, c].  grid = outer * ceil(cols / 32), block = (32, 8)
__global__ void sum_middle(const float* __restrict__ x, float* __restrict__ out, int rows, int cols) {
    __shared__ float part[8][32];
    const int tiles = (cols + 31) / 32;
    const long outer = blockIdx.x / tiles;
    const int col = blockIdx.x % tiles * 32 + threadIdx.x;
    float sum = 0.f;
    if (col < cols) {
#pragma unroll 4
        for (int r = threadIdx.y; r < rows; r += 8) sum += x[(outer * rows + r) * cols + col];
    }
    part[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && col < cols) {
        for (int y = 1; y < 8; ++y) sum += part[y][threadIdx.x];
        out[outer * cols + col] = sum;
    }
}
