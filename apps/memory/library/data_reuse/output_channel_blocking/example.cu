// 3 x 3 convolution of 3 channels, no padding.  grid = (ceil((H - 2) * (W - 2) / 128), ceil(OUT / 16), N), block = 128
constexpr int TAPS = 3 * 3 * 3, GROUP = 16;

__global__ void stem(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
                     float* __restrict__ out, int OUT, int H, int W) {
    __shared__ __align__(16) float w[TAPS][GROUP];
    const int first = blockIdx.y * GROUP, pixels = (H - 2) * (W - 2), p = blockIdx.x * 128 + threadIdx.x;
    for (int i = threadIdx.x; i < TAPS * GROUP; i += 128) {
        const int tap = i / GROUP, c = i % GROUP;
        w[tap][c] = first + c < OUT ? weight[(first + c) * TAPS + tap] : 0.f;
    }
    __syncthreads();
    if (p >= pixels) return;
    const float* corner = x + blockIdx.z * 3L * H * W + p / (W - 2) * W + p % (W - 2);
    float sum[GROUP] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        const float v = corner[(tap / 9 * H + tap / 3 % 3) * W + tap % 3];
#pragma unroll
        for (int c = 0; c < GROUP; ++c) sum[c] += v * w[tap][c];
    }
#pragma unroll
    for (int c = 0; c < GROUP; ++c)
        if (first + c < OUT) out[((long)blockIdx.z * OUT + first + c) * pixels + p] = sum[c] + bias[first + c];
}
