// Max pool of [planes, H, W] with no padding.  grid = (planes, ceil(OH * OW / 256)), block = 256
#ifndef WINDOW  // Set through cuda(source, flags=["-DWINDOW=3", "-DSTRIDE=2", "-DH=37", "-DW=45"])
#define WINDOW 3
#define STRIDE 2
#define H 37
#define W 45
#endif
constexpr unsigned OH = (H - WINDOW) / STRIDE + 1, OW = (W - WINDOW) / STRIDE + 1;

__global__ void max_pool(const float* __restrict__ x, float* __restrict__ out) {
    const unsigned i = blockIdx.y * 256 + threadIdx.x;
    if (i >= OH * OW) return;
    const float* corner = x + (long)blockIdx.x * H * W + i / OW * STRIDE * W + i % OW * STRIDE;
    float best = -INFINITY;
#pragma unroll
    for (int k = 0; k < WINDOW * WINDOW; ++k) {
        const float v = corner[k / WINDOW * W + k % WINDOW];
        if (v > best || v != v) best = v;  // PyTorch keeps a NaN, and fmaxf would drop it.
    }
    out[(long)blockIdx.x * OH * OW + i] = best;
}
