// out[pixel] = the least channel of x[pixels, 16] @ w[channels, 16].T, with channels a multiple of 8.
// grid = ceil(pixels / 64), block = 128.  wgmma lays its accumulators out in the same way.
#include <cuda_fp16.h>

__global__ void least(const half* __restrict__ x, const half* __restrict__ w, float* out, int pixels, int channels) {
    const int lane = threadIdx.x % 32, pair = lane % 4;
    const long first = blockIdx.x * 64L + threadIdx.x / 32 * 16 + lane / 4;
    const unsigned *rows = reinterpret_cast<const unsigned*>(x), *filters = reinterpret_cast<const unsigned*>(w);
    unsigned a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const long pixel = first + i % 2 * 8;
        a[i] = pixel < pixels ? rows[pixel * 8 + i / 2 * 4 + pair] : 0;
    }
    float low[2] = {INFINITY, INFINITY};
    for (int c = 0; c < channels; c += 8) {
        const unsigned* b = filters + (c + lane / 4) * 8 + pair;
        float d[4] = {};
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[4]));
        low[0] = fminf(low[0], fminf(d[0], d[1]));
        low[1] = fminf(low[1], fminf(d[2], d[3]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        for (int apart = 1; apart < 4; apart *= 2) low[i] = fminf(low[i], __shfl_xor_sync(~0u, low[i], apart));
        if (pair == 0 && first + 8 * i < pixels) out[first + 8 * i] = low[i];
    }
}
