// conv_transpose1d of x[N, IN, L] with weight[IN, OUT, K].  grid = (N * OUT, ceil(length / 256)), block = 256
constexpr int K = 5, STRIDE = 2, PAD = 1;

__global__ void upsample(const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
                         float* __restrict__ out, int IN, int OUT, int L, int length) {
    const int o = blockIdx.y * 256 + threadIdx.x, channel = blockIdx.x % OUT;
    if (o >= length) return;
    const int phase = (o + PAD) % STRIDE, newest = (o + PAD) / STRIDE;
    // Step j reads input newest - j with tap phase + j * STRIDE.
    const int first = max(0, newest - (L - 1)), end = min(newest + 1, (K - phase + STRIDE - 1) / STRIDE);
    const float* sample = x + (long)(blockIdx.x / OUT) * IN * L;
    float sum = bias[channel];
    for (int j = first; j < end; ++j) {
#pragma unroll 4
        for (int c = 0; c < IN; ++c)
            sum += sample[(long)c * L + newest - j] * weight[(c * OUT + channel) * K + phase + j * STRIDE];
    }
    out[(long)blockIdx.x * length + o] = sum;
}
