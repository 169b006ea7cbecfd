// out[r] = sum of the squares of row r, with cols a multiple of 4.  grid = rows, block = 256
constexpr int STAGES = 3, CHUNK = 2048;
__device__ unsigned address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ void fetch(float* to, const float* from, int bytes, uint64_t* barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(address(barrier)), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address(to)), "l"(from), "r"(bytes), "r"(address(barrier)) : "memory");
}

__device__ void await(uint64_t* barrier, int parity) {
    const long long deadline = clock64() + 2000000000LL;
    for (int done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(address(barrier)), "r"(parity) : "memory");
        if (!done && clock64() > deadline) __trap();
    }
}

__global__ void row_squares(const float* x, float* out, int cols) {
    __shared__ __align__(128) float ring[STAGES][CHUNK];
    __shared__ uint64_t full[STAGES];
    __shared__ float part[8];
    const float* row = x + blockIdx.x * (long)cols;
    const int chunks = (cols + CHUNK - 1) / CHUNK, t = threadIdx.x;
    auto length = [&](int c) { return min(CHUNK, cols - c * CHUNK); };
    auto fill = [&](int c) {
        if (t == 0 && c < chunks) fetch(ring[c % STAGES], row + c * CHUNK, 4 * length(c), &full[c % STAGES]);
    };
    for (int s = 0; t == 0 && s < STAGES; ++s)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&full[s])) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    for (int c = 0; c < STAGES; ++c) fill(c);
    float sum = 0.f;
    for (int c = 0; c < chunks; ++c) {
        await(&full[c % STAGES], c / STAGES & 1);
        for (int i = t; i < length(c); i += 256) sum += ring[c % STAGES][i] * ring[c % STAGES][i];
        __syncthreads();
        fill(c + STAGES);
    }
    for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
    if (t % 32 == 0) part[t / 32] = sum;
    __syncthreads();
    if (t == 0) out[blockIdx.x] = part[0] + part[1] + part[2] + part[3] + part[4] + part[5] + part[6] + part[7];
}
