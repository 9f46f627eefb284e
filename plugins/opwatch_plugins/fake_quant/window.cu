// `observe` of quantize.cu for range_abs_max, whose state's rows are the scales, the next position
// in the window, and the window.

typedef long long i64;

// One warp for each scale, since the window is searched whenever its maximum leaves it.
extern "C" __global__ void observe_range(int* peaks, float* state, i64 count, i64 window) {
  const i64 i = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  if (i >= count) return;
  const int peak = peaks[i];
  const float old_scale = state[i], magnitude = __int_as_float(max(peak - 1, 0));
  const i64 position = (i64)state[count + i];
  float* slots = state + 2 * count + i;
  float scale = fmaxf(old_scale, magnitude);
  if (peak && magnitude < old_scale && slots[position * count] == old_scale) {
    scale = magnitude;
#pragma unroll 8
    for (i64 slot = lane; slot < window; slot += 32) {
      const float held = slots[slot * count];
      if (slot != position) scale = fmaxf(scale, held);
    }
  }
  for (int step = 16; step; step /= 2) scale = fmaxf(scale, __shfl_xor_sync(~0u, scale, step));
  __syncwarp();  // every lane has read the state
  if (lane) return;
  peaks[i] = __float_as_int(scale);
  if (!peak) return;
  slots[position * count] = magnitude;
  state[count + i] = (float)((position + 1) % window);
  state[i] = scale;
}
