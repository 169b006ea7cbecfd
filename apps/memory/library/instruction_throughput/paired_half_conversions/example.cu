// silu(gate) * up in bfloat16, on 16-byte aligned tensors.  grid = ceil(n / 2048), block = 256
#include <cuda_bf16.h>

struct __align__(16) Eight { __nv_bfloat162 pair[4]; };

__device__ float swiglu(float g, float u) { return __fdividef(g, 1.f + __expf(-g)) * u; }

__global__ void gated(const __nv_bfloat16* __restrict__ gate, const __nv_bfloat16* __restrict__ up,
                      __nv_bfloat16* __restrict__ out, long n) {
    const long i = 8 * (blockIdx.x * 256L + threadIdx.x);
    if (i + 8 > n) {
        for (long j = i; j < n; ++j)
            out[j] = __float2bfloat16(swiglu(__bfloat162float(gate[j]), __bfloat162float(up[j])));
        return;
    }
    Eight gs, us, result;
    reinterpret_cast<uint4&>(gs) = *reinterpret_cast<const uint4*>(gate + i);
    reinterpret_cast<uint4&>(us) = *reinterpret_cast<const uint4*>(up + i);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const float2 g = __bfloat1622float2(gs.pair[k]), u = __bfloat1622float2(us.pair[k]);
        result.pair[k] = __floats2bfloat162_rn(swiglu(g.x, u.x), swiglu(g.y, u.y));
    }
    *reinterpret_cast<uint4*>(out + i) = reinterpret_cast<const uint4&>(result);
}
