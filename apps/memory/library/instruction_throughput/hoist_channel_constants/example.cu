// Eval-mode batch norm and ReLU on [N, C, pixels].  grid = (N * C, ceil(pixels / 2048)), block = 256
__global__ void norm_relu(const float* __restrict__ x, const float* __restrict__ mean,
                          const float* __restrict__ variance, const float* __restrict__ weight,
                          const float* __restrict__ bias, float* __restrict__ out, int C, int pixels, float eps) {
    const int c = blockIdx.x % C;
    const float centre = mean[c], scale = weight[c] * rsqrtf(variance[c] + eps), shift = bias[c];
    x += (long)blockIdx.x * pixels;
    out += (long)blockIdx.x * pixels;
    const int first = blockIdx.y * 2048 + threadIdx.x;
    float v[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) v[k] = first + k * 256 < pixels ? x[first + k * 256] : 0.f;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const float y = fmaf(v[k] - centre, scale, shift);
        if (first + k * 256 < pixels) out[first + k * 256] = y < 0.f ? 0.f : y;
    }
}
