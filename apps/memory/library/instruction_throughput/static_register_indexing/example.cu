// The TOP largest values along the middle axis of [outer, rows, cols], in descending order.
// grid = (ceil(cols / 128), outer), block = 128
constexpr int TOP = 4;

__global__ void top_values(const float* __restrict__ x, float* __restrict__ out, int rows, long cols) {
    const long col = blockIdx.x * 128L + threadIdx.x, outer = blockIdx.y;
    if (col >= cols) return;
    float best[TOP];
#pragma unroll
    for (int k = 0; k < TOP; ++k) best[k] = -INFINITY;
    for (int r = 0; r < rows; ++r) {
        float v = x[(outer * rows + r) * cols + col];
#pragma unroll
        for (int k = 0; k < TOP; ++k) {  // The smaller of the two sinks to the next place.
            const float held = best[k];
            const bool rises = v > held || v != v;
            best[k] = rises ? v : held;
            v = rises ? held : v;
        }
    }
#pragma unroll
    for (int k = 0; k < TOP; ++k) out[(outer * TOP + k) * cols + col] = best[k];
}
