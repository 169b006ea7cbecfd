// RMS norm over the channels of [N, C, pixels].  It rereads x and does not hold C values in each thread.
// grid = (ceil(pixels / 256), N), block = 256
constexpr int CHUNK = 8;

__global__ void __launch_bounds__(256, 4) channel_rms(const float* __restrict__ x, float* __restrict__ out,
                                                      int C, long pixels, float eps) {
    const long p = blockIdx.x * 256L + threadIdx.x, base = blockIdx.y * pixels * C + p;
    if (p >= pixels) return;
    float squares = 0.f;
#pragma unroll 1
    for (int first = 0; first < C; first += CHUNK) {
        float v[CHUNK];
#pragma unroll
        for (int k = 0; k < CHUNK; ++k) v[k] = first + k < C ? x[base + (first + k) * pixels] : 0.f;
#pragma unroll
        for (int k = 0; k < CHUNK; ++k) squares += v[k] * v[k];
    }
    const float scale = rsqrtf(squares / C + eps);
#pragma unroll 4
    for (int c = C - 1; c >= 0; --c) out[base + c * pixels] = x[base + c * pixels] * scale;  // Newest in cache first.
}
