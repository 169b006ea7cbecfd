// Leaky ReLU of n floats.  x and out are 16-byte aligned.  grid = ceil(n / 1024), block = 256
__device__ float leaky(float v, float slope) { return v > 0.f ? v : v * slope; }

__global__ void leaky_relu(const float* __restrict__ x, float* __restrict__ out, long n, float slope) {
    const long i = 4 * (blockIdx.x * (long)blockDim.x + threadIdx.x);
    if (i + 4 <= n) {
        float4 v = *reinterpret_cast<const float4*>(x + i);
        v.x = leaky(v.x, slope);
        v.y = leaky(v.y, slope);
        v.z = leaky(v.z, slope);
        v.w = leaky(v.w, slope);
        *reinterpret_cast<float4*>(out + i) = v;
    } else {
        for (long j = i; j < n; ++j) out[j] = leaky(x[j], slope);
    }
}
