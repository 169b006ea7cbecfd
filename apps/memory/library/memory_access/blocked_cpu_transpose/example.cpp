#include <algorithm>

// [batch, rows, cols] -> [batch, cols, rows]
void transpose(const float* __restrict x, float* __restrict out, long batch, long rows, long cols) {
    constexpr long TILE = 32;
#pragma omp parallel for collapse(3) schedule(static)
    for (long b = 0; b < batch; ++b)
        for (long r0 = 0; r0 < rows; r0 += TILE)
            for (long c0 = 0; c0 < cols; c0 += TILE) {
                const long height = std::min(TILE, rows - r0), width = std::min(TILE, cols - c0);
                float tile[TILE][TILE];
                for (long r = 0; r < height; ++r)
                    for (long c = 0; c < width; ++c) tile[r][c] = x[(b * rows + r0 + r) * cols + c0 + c];
                for (long c = 0; c < width; ++c)
                    for (long r = 0; r < height; ++r) out[(b * cols + c0 + c) * rows + r0 + r] = tile[r][c];
            }
}
