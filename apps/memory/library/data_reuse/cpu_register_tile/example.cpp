#include <algorithm>
#include <cstring>

typedef float Vector __attribute__((vector_size(32)));

// c = a[M, K] @ b[K, N], with b packed once as
// F.pad(b, (0, -N % 16)).view(K, -1, 16).transpose(0, 1).contiguous()
void product(const float* __restrict a, const float* __restrict panels, float* __restrict c, long M, long N, long K) {
#pragma omp parallel for collapse(2) schedule(static)
    for (long n = 0; n < N; n += 16)
        for (long m = 0; m < M; m += 4) {
            const float* rows[4];
            for (int i = 0; i < 4; ++i) rows[i] = a + std::min(m + i, M - 1) * K;
            Vector sum[4][2] = {};
            for (long k = 0; k < K; ++k) {
                Vector low, high;
                std::memcpy(&low, panels + n * K + k * 16, sizeof low);
                std::memcpy(&high, panels + n * K + k * 16 + 8, sizeof high);
#pragma GCC unroll 4
                for (int i = 0; i < 4; ++i) {
                    sum[i][0] += rows[i][k] * low;
                    sum[i][1] += rows[i][k] * high;
                }
            }
            for (long i = 0; i < std::min(4L, M - m); ++i)
                std::memcpy(c + (m + i) * N + n, sum[i], std::min(16L, N - n) * sizeof(float));
        }
}
