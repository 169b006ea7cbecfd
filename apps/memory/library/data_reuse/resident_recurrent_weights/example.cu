// h = tanh(projected[t] + weight @ h), with projected and out as [steps, batch, H].  grid = batch, block = H
constexpr int H = 64;

__global__ void __launch_bounds__(H) rnn(const float* __restrict__ projected, const float* __restrict__ weight,
                                         const float* __restrict__ h0, float* __restrict__ out, int steps) {
    __shared__ __align__(16) float state[2][H];
    const int unit = threadIdx.x;
    const long stride = (long)gridDim.x * H;
    long at = (long)blockIdx.x * H + unit;
    float w[H];
#pragma unroll
    for (int k = 0; k < H; ++k) w[k] = weight[unit * H + k];
    state[0][unit] = h0[at];
    float next = projected[at];
    for (int t = 0; t < steps; ++t, at += stride) {
        float sum[4] = {next, 0.f, 0.f, 0.f};
        if (t + 1 < steps) next = projected[at + stride];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < H; ++k) sum[k % 4] += w[k] * state[t & 1][k];
        const float h = tanhf(sum[0] + sum[1] + (sum[2] + sum[3]));
        state[~t & 1][unit] = h;
        out[at] = h;
    }
}
