// out = x * y + x.  grid = ceil(n / (256 * ITEMS)), block = 256
constexpr int ITEMS = 8;

__global__ void gate(const float* __restrict__ x, const float* __restrict__ y, float* __restrict__ out, long n) {
    const long first = blockIdx.x * (256L * ITEMS) + threadIdx.x;
    float a[ITEMS], b[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
        const long i = first + k * 256;
        a[k] = i < n ? x[i] : 0.f;
        b[k] = i < n ? y[i] : 0.f;
    }
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
        const long i = first + k * 256;
        if (i < n) out[i] = fmaf(a[k], b[k], a[k]);
    }
}
