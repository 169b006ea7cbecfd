#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __constant__ const
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __cluster_dims__(...)
#define __launch_bounds__(...)

namespace gpu {
const int MOST_THREADS = 4096, STACK = 1 << 16, CLUSTER_FLOATS = 4096;
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[MOST_THREADS];
static bool finished[MOST_THREADS];
static int running;
alignas(16) static float cluster_memory[8][CLUSTER_FLOATS];
static float lanes[MOST_THREADS];
static void (*entry)(const void*);
static const void* closure;

template <class T> T min(T a, T b) { return a < b ? a : b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void __syncthreads() { swapcontext(&threads[running], &scheduler); }

inline float shuffle(float value, int lane) {
  lanes[running] = value;
  __syncthreads();
  value = lane >= 0 && lane < 32 ? lanes[running / 32 * 32 + lane] : value;
  __syncthreads();
  return value;
}
inline float __shfl_xor_sync(unsigned, float value, int apart) { return shuffle(value, running % 32 ^ apart); }
inline float __shfl_up_sync(unsigned, float value, int apart) { return shuffle(value, running % 32 - apart); }

inline void __syncwarp() { __syncthreads(); }

// wgmma's m64n64k16, with its first operand in registers and its second unswizzled.
inline void multiply(float (&d)[32], const uint32_t (&a)[4], const void* b, uint32_t place) {
  static _Float16 fragments[128][8];
  __builtin_memcpy(fragments[running], a, 16);
  __syncthreads();
  for (int i = 0; i < 32; ++i)
    for (int k = 0; k < 16; ++k) {
      const int column = i / 4 * 8 + running % 4 * 2 + i % 2, item = place % 65536 + k / 8 * (place >> 16) + column;
      const float weight = fragments[running / 4 * 4 + k % 8 / 2][k / 8 * 4 + i / 2 % 2 * 2 + k % 2];
      d[i] += weight * float(((const _Float16*)b)[item * 8 + k % 8]);
    }
  __syncthreads();
}

static void start() {
  entry(closure);
  finished[running] = true;
}

template <class Kernel> void launch(int grid, int block, int cluster, bool meets, const Kernel& kernel) {
  static char* stacks = (char*)malloc(long(MOST_THREADS) * STACK);
  const int together = block * cluster;
  entry = [](const void* kernel) { (*(const Kernel*)kernel)(); };
  closure = &kernel;
  for (int first = 0; first < grid; first += cluster) {
    for (int t = 0; t < together; ++t) {
      finished[t] = false;
      if (!meets) continue;
      getcontext(&threads[t]);
      threads[t].uc_stack = {stacks + long(t) * STACK, 0, STACK};
      threads[t].uc_link = &scheduler;
      makecontext(&threads[t], start, 0);
    }
    for (int left = together; left;)
      for (running = 0; running < together; ++running) {
        if (finished[running]) continue;
        blockIdx.x = first + running / block, threadIdx.x = running % block;
        if (meets) swapcontext(&scheduler, &threads[running]);
        else start();
        left -= finished[running];
      }
  }
}
}  // namespace gpu
