constexpr int ITEMS = $items, PLANE = $patch_y * $patch_x, PIXELS = $patch_z * PLANE, LOADS = $loads;
constexpr int STEPS = $steps, TOGETHER = $together, STRIPS = $strips, WOVEN = $woven, CHANNELS = 16 / WOVEN;
constexpr int PHASES = $spread_z * $spread_y, JOBS = $passes * PHASES;
// For each step, where its first eight channels lie in the patch, and in the high half how far on the next eight do.
static __constant__ uint32_t places[] = {$places};
static __constant__ int starts[] = {$starts};
extern __shared__ __align__(128) Pack<uint16_t, 8> patch[];
const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
const int x0 = blockIdx.x % $tiles_x * $tile_x, y0 = blockIdx.x / $tiles_x % $tiles_y * $tile_y;
const int z0 = blockIdx.x / ($tiles_x * $tiles_y) % $tiles_z * $tile_z;
[[maybe_unused]] const Int sample = blockIdx.x / ($tiles_x * $tiles_y * $tiles_z);
// Each warp's buffer holds its next three lots of weights while it multiplies, and then turns its sums.
float* buffer = reinterpret_cast<float*>(patch + ITEMS * (1 + $precise)) + warp * 16 * 72;
Pack<uint32_t, 4>* coming = reinterpret_cast<Pack<uint32_t, 4>*>(buffer) + lane;
auto fetch = [&](int job, int ahead, int slot) {
const int step = starts[job % PHASES] + ahead;
if (job < JOBS && step < starts[job % PHASES + 1]) {
const uint16_t* from = $weight + ((job / PHASES * STEPS + step) * 128 + threadIdx.x) * 8;
#pragma unroll
for (int i = 0; i < TOGETHER; ++i) copy_soon(coming + (slot * TOGETHER + i) * 32, from + i * 128 * 8);
}
copies_commit();
};
for (int slot = 0; slot < 3; ++slot) fetch(0, slot * TOGETHER, slot);
// The scale is a guess. A patch that then lies outside float16's range is read again.
float scale = 256.0f;
for (bool guessed = true;; guessed = false) {
float largest = 0.0f;
#pragma unroll 1
for (int first = threadIdx.x; first < ITEMS; first += 128 * LOADS) {
float values[LOADS][8];
#pragma unroll
for (int i = 0; i < LOADS; ++i) {
const unsigned item = min(first + 128 * i, ITEMS - 1), pixel = item % PIXELS, phase = item / PIXELS;
const int group = $groups > 1 ? phase / ($phases_z * $phases_y * $phases_x) : 0;
const int at_x = (x0 + pixel % $patch_x) * $stride_x + phase % $phases_x + $shift_x;
const int at_y = (y0 + pixel / $patch_x % $patch_y) * $stride_y + phase / $phases_x % $phases_y + $shift_y;
const int at_z = (z0 + pixel / PLANE) * $stride_z + phase / ($phases_x * $phases_y) % $phases_z + $shift_z;
const bool inside = unsigned(at_x) < $inputs_x && unsigned(at_y) < $inputs_y && unsigned(at_z) < $inputs_z;
[[maybe_unused]] const Int x = inside ? at_x : 0, y = inside ? at_y : 0, z = inside ? at_z : 0;
#pragma unroll
for (int c = 0; c < 8; ++c) {
[[maybe_unused]] const Int channel = $inputs % 8 ? min(group * 8 + c, $inputs - 1) : group * 8 + c;
@
}
}
#pragma unroll
for (int i = 0; i < LOADS; ++i) {
Pack<uint16_t, 8> high, low;
#pragma unroll
for (int c = 0; c < 8; ++c) {
const float size = fabsf(values[i][c]), scaled = values[i][c] * scale;
if (size < INFINITY) largest = fmaxf(largest, size);
high.at[c] = to_half(scaled);
low.at[c] = to_half(scaled - from_half(high.at[c]));
}
const int item = min(first + 128 * i, ITEMS - 1);
patch[item] = high;
if ($precise) patch[ITEMS + item] = low;
}
}
warpgroup_publish();
largest = across<128, larger>(largest);
if (!guessed || largest == 0.0f || (largest >= 0x1p-11f && largest < 0x1p7f)) break;
scale = 0x1p14f / binade(fmaxf(largest, 0x1p-110f));
}
#pragma unroll 1
for (int job = 0; job < JOBS; ++job) {
const int pass = job / PHASES, phase = job % PHASES;
float sums[STRIPS][32] = {};
#pragma unroll 1
for (int step = starts[phase], slot = 0; step < starts[phase + 1]; step += TOGETHER, slot = slot < 2 ? slot + 1 : 0) {
Pack<uint32_t, 4> weights[TOGETHER];
copies_wait<2>();
#pragma unroll
for (int i = 0; i < TOGETHER; ++i) weights[i] = coming[(slot * TOGETHER + i) * 32];
warpgroup_begin(sums);
#pragma unroll
for (int i = 0; i < TOGETHER * STRIPS; ++i) {
const int strip = i % STRIPS, start = strip / $plane_strips * PLANE + strip % $plane_strips * 64;
warpgroup_multiply(sums[strip], weights[i / STRIPS], patch, places[step + i / STRIPS] + start);
}
warpgroup_end(sums);
fetch(job, step - starts[phase] + 3 * TOGETHER, slot);
}
const int first = (pass * 4 + warp) * CHANNELS;
Pack<float, 2> affine[2];
#pragma unroll
for (int half = 0; half < 2; ++half) affine[half] = load<2>($affine + 2 * (first + (half * 8 + lane / 4) / WOVEN));
const float unscale = 1.0f / scale;
#pragma unroll
for (int strip = 0; strip < STRIPS; ++strip) {
__syncwarp();
#pragma unroll
for (int i = 0; i < 16; ++i) {
Pack<float, 2> two;
#pragma unroll
for (int j = 0; j < 2; ++j) two.at[j] = sums[strip][2 * i + j] * affine[i % 2].at[0] * unscale + affine[i % 2].at[1];
store(buffer + (i % 2 * 8 + lane / 4) * 72 + i / 2 * 8 + lane % 4 * 2, two);
}
__syncwarp();
#pragma unroll 1
for (unsigned along = lane; along < 64 * WOVEN; along += 32) {
const unsigned spot = strip % $plane_strips * 64 + along / WOVEN, row = spot / $patch_x, column = spot % $patch_x;
const Int x = (x0 + column) * $spread_x + along % WOVEN, y = (y0 + row) * $spread_y + phase % $spread_y;
const Int z = (z0 + strip / $plane_strips) * $spread_z + phase / $spread_y;
if (row >= $tile_y || column >= $tile_x || along % WOVEN >= $spread_x || first >= $outputs) continue;
if (x >= $outputs_x || y >= $outputs_y || z >= $outputs_z) continue;
#pragma unroll
for (int c = 0; c < CHANNELS; ++c) {
const Int channel = first + c;
if ($outputs % CHANNELS && channel >= $outputs) break;
const float sum = buffer[(c * WOVEN + along % WOVEN) * 72 + along / WOVEN];
@
}
}
}
__syncwarp();
for (int slot = 0; slot < 3; ++slot) fetch(job + 1, slot * TOGETHER, slot);
}
