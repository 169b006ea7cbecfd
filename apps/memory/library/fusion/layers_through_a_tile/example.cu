// Expand with ReLU, a depthwise filter of three taps, and project, along one axis. x and out are [4, length].
// A real one expands and projects on tensor cores.  grid = ceil(length / 126), block = 128
__global__ void bottleneck(const float* __restrict__ x, const float* __restrict__ expand, const float* __restrict__ taps,
                           const float* __restrict__ project, float* out, int length, int hidden) {
    __shared__ float tile[2][128];
    const int t = threadIdx.x, at = blockIdx.x * 126 + t - 1;  // The first and last threads are the halo.
    const bool inside = at >= 0 && at < length, owns = inside && t > 0 && t < 127;
    float in[4], sum[4] = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) in[c] = inside ? x[(long)c * length + at] : 0.f;
    for (int h = 0; h < hidden; ++h) {
        float value = 0.f;
#pragma unroll
        for (int c = 0; c < 4; ++c) value += expand[4 * h + c] * in[c];
        float* row = tile[h % 2];
        row[t] = inside ? fmaxf(value, 0.f) : 0.f;
        __syncthreads();
        if (!owns) continue;
        const float filtered = taps[3 * h] * row[t - 1] + taps[3 * h + 1] * row[t] + taps[3 * h + 2] * row[t + 1];
#pragma unroll
        for (int c = 0; c < 4; ++c) sum[c] += project[c * hidden + h] * filtered;
    }
#pragma unroll
    for (int c = 0; c < 4; ++c)
        if (owns) out[(long)c * length + at] = sum[c];
}
