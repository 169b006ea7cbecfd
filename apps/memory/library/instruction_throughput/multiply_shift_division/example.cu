// out = x + bias[channel] on a flat [N, C, pixels] with n < 2^31.  grid = ceil(n / 1024), block = 256
// For a divisor d: shift = (d - 1).bit_length(), magic = 2**32 * (2**shift - d) // d + 1
__device__ unsigned divide(unsigned n, unsigned magic, unsigned shift) { return (__umulhi(n, magic) + n) >> shift; }

__global__ void add_bias(const float* __restrict__ x, const float* __restrict__ bias, float* __restrict__ out,
                         unsigned n, unsigned C, unsigned pixels_magic, unsigned pixels_shift,
                         unsigned c_magic, unsigned c_shift) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const unsigned i = blockIdx.x * 1024 + k * 256 + threadIdx.x;
        const unsigned plane = divide(i, pixels_magic, pixels_shift);
        const unsigned channel = plane - divide(plane, c_magic, c_shift) * C;
        if (i < n) out[i] = x[i] + bias[channel];
    }
}
