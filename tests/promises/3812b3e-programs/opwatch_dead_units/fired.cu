// Sets fired[unit] for each unit with a value beyond the threshold. A NaN counts as beyond it.
// `values` is contiguous, with the shape [size / (units * inner), units, inner].
// opwatch passes every parameter as 8 bytes: a pointer, a long long or a double.
extern "C" __global__ void mark_fired(const float* values, long long size, long long units,
                                      long long inner, double threshold, long long* fired) {
  const float limit = (float)threshold;
  const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long at = first; at < size; at += stride) {
    if (!(fabsf(values[at]) <= limit)) {
      fired[at / inner % units] = 1;  // threads that race all write the same value
    }
  }
}
