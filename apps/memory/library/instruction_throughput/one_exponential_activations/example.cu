// mish(gelu(x, approximate="tanh")).  grid = ceil(n / 1024), block = 256
__device__ float gelu_tanh(float x) {
    const float twice_u = 1.5957691216f * x * fmaf(0.044715f * x, x, 1.f);
    return __fdividef(x, 1.f + __expf(-twice_u));  // An infinite denominator gives 0, the true limit.
}

__device__ float mish(float x) {
    const float e = __expf(fminf(x, 20.f));  // The ratio is 1 in float32 well before 20.
    const float n = e * (e + 2.f);
    return x * __fdividef(n, n + 2.f);
}

__global__ void activate(const float* __restrict__ x, float* __restrict__ out, long n) {
    const long first = blockIdx.x * 1024L + threadIdx.x;
    float v[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) v[k] = first + k * 256 < n ? x[first + k * 256] : 0.f;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const float y = mish(gelu_tanh(v[k]));
        if (first + k * 256 < n) out[first + k * 256] = y;
    }
}
