// out[i] = table[ids[i]] + position[i % length], in rows of `vectors` float4.  grid = ceil(count / 8), block = 256
__global__ void embed(const long* __restrict__ ids, const float4* __restrict__ table,
                      const float4* __restrict__ position, float4* __restrict__ out,
                      long count, int length, int vectors) {
    const long i = blockIdx.x * 8L + threadIdx.x / 32;
    if (i >= count) return;
    const float4* word = table + ids[i] * vectors;
    const float4* place = position + i % length * vectors;
#pragma unroll 4
    for (int v = threadIdx.x % 32; v < vectors; v += 32) {
        const float4 a = word[v];
        const float4 b = place[v];
        out[i * vectors + v] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
    }
}
