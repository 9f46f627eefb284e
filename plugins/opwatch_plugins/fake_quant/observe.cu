// Turns measured peaks into scales, in place, and updates the observer's state.
// Mirrors `observe` in reference.py. The state has one row of `count` floats for each number that
// the observer keeps; the first row holds the scales.

typedef long long i64;

enum Observer { ABS_MAX, RANGE, MOVING_AVERAGE, EMA };
constexpr float FLOAT_MAX = 3.402823466e38f;

__device__ float magnitude_of(int peak) { return __int_as_float(max(peak - 1, 0)); }

// One thread for each scale.
extern "C" __global__ void observe(int* peaks, float* state, i64 count, i64 observer, double rate) {
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  float scale = magnitude_of(peaks[i]);
  if (state && !peaks[i]) {
    if (observer != ABS_MAX) scale = state[i];
  } else if (state) {
    if (observer == MOVING_AVERAGE) {
      const float total = fminf((float)rate * state[count + i] + scale, FLOAT_MAX);
      const float weight = (float)rate * state[2 * count + i] + 1.0f;
      state[count + i] = total;
      state[2 * count + i] = weight;
      scale = total / weight;
    } else if (observer == EMA) {
      if (state[count + i] > 0.0f)
        scale = fminf((float)rate * state[i] + (float)(1.0 - rate) * scale, FLOAT_MAX);
      state[count + i] = 1.0f;
    }
    state[i] = scale;
  }
  peaks[i] = __float_as_int(scale);
}

// One warp for each scale, since the window is searched whenever its maximum leaves it.
extern "C" __global__ void observe_range(int* peaks, float* state, i64 count, i64 window) {
  const i64 i = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  if (i >= count) return;
  const int peak = peaks[i];
  const float old_scale = state[i], magnitude = magnitude_of(peak);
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
