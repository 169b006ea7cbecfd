// c = a[M, K] @ b[K, N], with K and N multiples of 4.  grid = (ceil(M / 32), ceil(N / 32)), block = 256
constexpr int STAGES = 3;

__device__ void copy16(void* shared, const void* global, bool valid) {
    const unsigned to = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(global), "r"(valid ? 16 : 0) : "memory");
}

__global__ void product(const float* a, const float* b, float* c, int M, int N, int K) {
    __shared__ __align__(16) float as[STAGES][32][36], bs[STAGES][32][32];
    const int y = threadIdx.x / 8, x = threadIdx.x % 8 * 4, tiles = (K + 31) / 32;
    const long row = blockIdx.x * 32L + y, col = blockIdx.y * 32L + x;
    auto fetch = [&](int tile) {
        if (tile < tiles) {
            const long k = tile * 32L;
            const bool in_a = row < M && k + x < K, in_b = k + y < K && col < N;
            copy16(&as[tile % STAGES][y][x], in_a ? a + row * K + k + x : a, in_a);
            copy16(&bs[tile % STAGES][y][x], in_b ? b + (k + y) * N + col : b, in_b);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    for (int tile = 0; tile < STAGES - 1; ++tile) fetch(tile);
    float4 sum = make_float4(0.f, 0.f, 0.f, 0.f);
    for (int tile = 0; tile < tiles; ++tile) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();  // This tile has arrived, and everyone has finished with the one before.
        fetch(tile + STAGES - 1);
#pragma unroll
        for (int k = 0; k < 32; ++k) {
            const float u = as[tile % STAGES][y][k];
            const float4 v = *reinterpret_cast<const float4*>(&bs[tile % STAGES][k][x]);
            sum.x += u * v.x, sum.y += u * v.y, sum.z += u * v.z, sum.w += u * v.w;
        }
    }
    if (row < M && col < N) *reinterpret_cast<float4*>(c + row * N + col) = sum;
}
