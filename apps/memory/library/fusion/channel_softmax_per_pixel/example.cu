// tanh(scale * softmax(y + bias, dim=1)) on [N, C, pixels].  grid = (ceil(pixels / 256), N), block = 256
constexpr int C = 24;

__global__ void channel_tail(const float* __restrict__ y, const float* __restrict__ bias, float* __restrict__ out,
                             long pixels, float scale) {
    const long p = blockIdx.x * 256L + threadIdx.x, base = blockIdx.y * pixels * C + p;
    if (p >= pixels) return;
    float v[C], top = -INFINITY, sum = 0.f;
#pragma unroll
    for (int c = 0; c < C; ++c) {
        v[c] = y[base + c * pixels] + bias[c];
        top = fmaxf(top, v[c]);
    }
#pragma unroll
    for (int c = 0; c < C; ++c) sum += v[c] = __expf(v[c] - top);
    const float factor = scale / sum;
#pragma unroll
    for (int c = 0; c < C; ++c) out[base + c * pixels] = tanhf(v[c] * factor);
}
