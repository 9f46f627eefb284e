// Measures and quantizes a dense tensor. Mirrors `measure`, `observe` and `quantize` in reference.py.
// kernels.py picks a variant by defining these names.
#ifndef DTYPE
#define DTYPE BFLOAT16
#define PACK 8           // elements in one load: up to 16 bytes' worth
#define LAYOUT CHANNELS
#define SIDES 2          // 2 with a zero point
#define FORMAT INT
#define HALF_AWAY false
#define STOCHASTIC true
#define OWN_SCALES 0     // nonzero: groups are scaled by their own values; their length in packs
#define OUTPUT VALUES
#define MASK true
#define TALLY true
#endif

typedef long long i64;
typedef unsigned long long u64;

enum Dtype { FLOAT32, FLOAT16, BFLOAT16 };
// Under TENSOR, CHANNELS and GROUPS, a run of adjacent packs shares a scale. Under COLUMNS,
// adjacent elements have different scales, which hold for all the rows of a slab. STACKS are
// COLUMNS so short that one thread can hold them.
enum Layout { TENSOR, CHANNELS, GROUPS, COLUMNS, STACKS };
enum Format { INT, FP8_E4M3, FP8_E5M2, MXFP8, MXFP4, NVFP4 };
enum Observer { ABS_MAX, MOVING_AVERAGE, EMA };
enum Output { NOTHING, VALUES, LEVELS };

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int DEPTH = 4;  // loads that each thread has in flight
constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr float DTYPE_MAX = DTYPE == FLOAT32 ? FLOAT_MAX : DTYPE == FLOAT16 ? 65504.0f : 0x1.fep127f;
constexpr int GROUP_PACKS = OWN_SCALES ? OWN_SCALES : 1;
constexpr bool BLOCKED = FORMAT == MXFP8 || FORMAT == MXFP4 || FORMAT == NVFP4;

struct Divisor {
  u64 value, inverse;  // inverse = (2^64 - 1) / value
  __device__ u64 quotient(u64 n) const {
    const u64 estimate = __umul64hi(n, inverse);
    return estimate + (n - estimate * value >= value);
  }
};

// kernels.py declares the same fields, and the compiler checks that they agree.
struct Job {
  const void* x;
  void* out;  // may be x
  unsigned char* unclipped;
  float* scales;
  int* peaks;
  float* state;
  double* tally;
  const u64* seed;
  i64 start;  // the place of x[0] in the whole tensor
  i64 side;   // from a scale, peak or state above zero to its fellow below
  float lowest, highest, inverse_highest, lowest_ratio;
  i64 observer;
  double rate;
  i64 packs;
  Divisor run, count;              // packs in a run; scales (under COLUMNS, in a slab)
  i64 width, rows, chunk, chunks;  // COLUMNS: packs in a row; rows in a slab and in a block
};

// ---- Loading and storing

constexpr int WORDS = DTYPE == FLOAT32 ? PACK : (PACK + 1) / 2;
struct alignas(4 * WORDS) Pack { unsigned words[WORDS]; };

// What lies outside the tensor reads as NaN, which no maximum takes.
__device__ Pack load(const Job& job, i64 index, bool inside) {
  Pack pack;
  for (unsigned& word : pack.words) word = ~0u;
  if (!inside) return pack;
  if constexpr (PACK > 1) pack = ((const Pack*)job.x)[index];
  else if constexpr (DTYPE == FLOAT32) pack.words[0] = ((const unsigned*)job.x)[index];
  else pack.words[0] = ((const unsigned short*)job.x)[index];
  return pack;
}

__device__ float widen(unsigned word, bool upper) {
  if constexpr (DTYPE == BFLOAT16) return __uint_as_float(upper ? word & 0xffff0000u : word << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(upper ? word >> 16 : word)));
  return value;
}

__device__ float element(const Pack& pack, int k) {
  return DTYPE == FLOAT32 ? __uint_as_float(pack.words[k]) : widen(pack.words[k / 2], k % 2);
}

__device__ unsigned narrow_one(float value) {
  const unsigned bits = __float_as_uint(value);
  if constexpr (DTYPE == BFLOAT16) return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ unsigned narrow(float lower, float upper) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  if constexpr (DTYPE == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
  return word;
#else
  return narrow_one(lower) | narrow_one(upper) << 16;
#endif
}

__device__ void store(const Job& job, i64 index, const float* values) {
  if constexpr (PACK > 1) {
    Pack pack;
    for (int k = 0; k < WORDS; ++k)
      pack.words[k] = DTYPE == FLOAT32 ? __float_as_uint(values[k]) : narrow(values[2 * k], values[2 * k + 1]);
    ((Pack*)job.out)[index] = pack;
  } else if constexpr (DTYPE == FLOAT32) ((float*)job.out)[index] = values[0];
  else ((unsigned short*)job.out)[index] = narrow(values[0], 0.0f);
}

// ---- Arithmetic

// The largest finite |x| or, with two sides, the largest finite x and -x.
struct Extent {
  float sides[SIDES];

  __device__ static Extent empty() {
    Extent extent;
    for (float& side : extent.sides) side = __uint_as_float(0xff800000u);
    return extent;
  }

  __device__ bool found() const { return sides[0] >= -FLOAT_MAX; }
  __device__ float magnitude(int side) const { return fabsf(fmaxf(sides[side], 0.0f)); }

  // Adding x * 0 turns an infinity into NaN, which fmaxf passes over.
  __device__ void add(float x) {
    x = fmaf(x, 0.0f, x);
    for (int s = 0; s < SIDES; ++s) sides[s] = fmaxf(sides[s], SIDES == 1 ? fabsf(x) : s ? -x : x);
  }

  __device__ void add(const Pack& pack) {
    for (int k = 0; k < PACK; ++k) add(element(pack, k));
  }

  __device__ void add(const Extent& other) {
    for (int s = 0; s < SIDES; ++s) sides[s] = fmaxf(sides[s], other.sides[s]);
  }

  __device__ void share_among(int lanes) {
    for (int step = 1; step < lanes; step *= 2)
      for (float& side : sides) side = fmaxf(side, __shfl_xor_sync(~0u, side, step));
  }
};

// Mirrors `uniform` in noise.py.
struct Noise {
  unsigned low = 0, high = 0;

  __device__ Noise(const Job& job) {
    if constexpr (STOCHASTIC) {
      u64 mixed = __ldg(job.seed) * 0x9e3779b97f4a7c15ull;
      mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9ull;
      mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebull;
      mixed ^= mixed >> 31;
      low = mixed, high = mixed >> 32;
    }
  }

  // For element `k` of a pack. Only a launch with packs of one element starts inside the tensor.
  __device__ float uniform(const Job& job, u64 index, int k) const {
    const unsigned quad = PACK == 1 ? (job.start + index) / 4 : (unsigned)index * (PACK / 4) + k / 4;
    const int turns = PACK == 1 ? (job.start + index) % 4 : k % 4;
    unsigned word = quad * 0x61c88647u + low;
    word = (word ^ word >> 16) * 0x21f0aaadu;
    word = (word ^ word >> 15 ^ high) * 0x735a2d97u;
    word ^= word >> 15;
    for (int turn = 0; turn < turns; ++turn) word *= 0x2c9277b5u;
    return __uint_as_float(__funnelshift_r(word, 0x7f, 9)) - 1.0f;  // its high bits, as a mantissa
  }
};

__device__ float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
__device__ float power_of_two(float x) { return __int_as_float(__float_as_int(x) & 0x7f800000); }

__device__ float nearest(float magnitude, int mantissa_bits, float smallest_normal) {
  const float binade = fmaxf(power_of_two(magnitude), smallest_normal), lift = 1 << (23 - mantissa_bits);
  return fmaf(binade, -lift, fmaf(binade, lift, magnitude));
}

// Both sums round towards zero, so the result is the level at or below their exact value.
__device__ float by_chance(float magnitude, int mantissa_bits, float smallest_normal, float chance) {
  const float gap = fmaxf(power_of_two(magnitude), smallest_normal) * (1.0f / (1 << mantissa_bits));
  return fmaf(gap, -0x1p23f, __fmaf_rz(gap, 0x1p23f, __fmaf_rz(gap, chance, magnitude)));
}

// `shift` is a factor that keeps `restore` from overflowing or, with two sides, the zero point.
struct Grid { float multiplier, step, shift, threshold; };

__device__ Extent scales_at(const Job& job, i64 index) {
  Extent scales;
  for (int s = 0; s < SIDES; ++s) scales.sides[s] = job.scales[index + s * job.side];
  return scales;
}

__device__ Grid grid_of(const Job& job, const Extent& scales) {
  const float highest = job.highest, scale = scales.sides[0];
  if constexpr (SIDES == 2) {
    // Division is slow on zeros, which are what a ReLU leaves below zero.
    const float below = scales.sides[SIDES - 1], span = fminf(scale + below, FLOAT_MAX);
    const float step = span > 0.0f ? fmaxf((span > 0.0f ? span : 1.0f) / (highest - job.lowest), 0x1p-126f) : 0x1p-126f;
    const float steps_below = rintf((below > 0.0f ? below : step * 0.25f) / step);
    return {1.0f / step, step, fminf(steps_below + job.lowest, highest), fmaxf(scale, below)};
  } else if constexpr (FORMAT == INT) {
    const float multiplier = highest * (1.0f / (scale <= 1e-30f ? scale + 1e-6f : scale));
    return {HALF_AWAY && scale == 0.0f ? 0.0f : multiplier, scale * (scale > 1.0f ? 0x1p-64f : 0x1p64f),
            scale > 1.0f ? 0x1p64f : 0x1p-64f, scale};
  } else if constexpr (FORMAT == NVFP4) {
    const float unit = fmaxf(job.scales[0] / (6.0f * 448.0f), 0x1p-120f);
    // Division is slow on zeros, and an empty block gets the smallest scale either way.
    const float ratio = (scale > 0.0f ? scale : unit * 0x1p-5f) / 6.0f / unit;
    const float block = nearest(clamp(ratio, 0x1p-6f, 448.0f), 3, 0x1p-6f), step = unit * block;
    return {1.0f / unit / block, step, 1.0f, fminf(step * 6.0f, FLOAT_MAX)};
  } else if constexpr (BLOCKED) {
    const int exponent = max((__float_as_int(scale) >> 23) - (FORMAT == MXFP8 ? 8 : 2), 0);
    const float step = fmaxf(__int_as_float(exponent << 23), 0x1p-127f);
    return {__int_as_float((254 - exponent) << 23), step, 1.0f, step * highest};
  } else {
    return {fminf(highest / scale, FLOAT_MAX), scale / highest, 1.0f, scale};
  }
}

// The grid of a group, from its own values. One thread keeps the scale.
__device__ Grid own_grid(const Job& job, const Extent& extent, bool keeper, i64 index) {
  Extent scales;
  for (int s = 0; s < SIDES; ++s) {
    scales.sides[s] = extent.magnitude(s);
    if (!BLOCKED && job.state && keeper && extent.found()) job.state[index + s * job.side] = scales.sides[s];
  }
  return grid_of(job, scales);
}

__device__ float whole(float x, float chance) {
  if constexpr (STOCHASTIC) return truncf(__fadd_rz(x, copysignf(chance, x)));
  else return HALF_AWAY ? truncf(x + copysignf(0x1.fffffep-2f, x)) : rintf(x);
}

__device__ float round_to_level(const Job& job, const Grid& grid, float scaled, float chance) {
  if constexpr (SIDES == 2) {
    return clamp(whole(scaled, chance) + grid.shift, job.lowest, job.highest);
  } else if constexpr (FORMAT == INT) {
    return whole(clamp(scaled, job.lowest, job.highest), chance);
  } else {
    constexpr bool E4M3 = FORMAT == FP8_E4M3 || FORMAT == MXFP8;
    constexpr int BITS = FORMAT == FP8_E5M2 ? 2 : E4M3 ? 3 : 1;
    constexpr float NORMAL = FORMAT == FP8_E5M2 ? 0x1p-14f : E4M3 ? 0x1p-6f : 1.0f;
    const float magnitude = fminf(fabsf(scaled), job.highest);
    return copysignf(STOCHASTIC ? by_chance(magnitude, BITS, NORMAL, chance) : nearest(magnitude, BITS, NORMAL), scaled);
  }
}

__device__ bool is_clipped(const Job& job, const Grid& grid, float x, float scaled) {
  if constexpr (SIDES == 2) return rintf(scaled) + grid.shift > job.highest || rintf(scaled) + grid.shift < job.lowest;
  else if constexpr (BLOCKED) return fabsf(scaled) > job.highest;
  else return x > grid.threshold || x < grid.threshold * job.lowest_ratio;
}

__device__ float restore(const Job& job, const Grid& grid, float level) {
  float value = (SIDES == 2 ? level - grid.shift : level) * grid.step;
  if constexpr (FORMAT == INT && SIDES == 1) {
    // One correction makes this the exact quotient, for every divisor 2^k - 1 up to 32767.
    const float highest = job.highest, inverse = job.inverse_highest, estimate = value * inverse;
    value = fmaf(-fmaf(highest, estimate, -value), inverse, estimate) * grid.shift;
  }
  // An MX value never leaves the binade of its block's largest element.
  return FORMAT == MXFP8 || FORMAT == MXFP4 ? value : clamp(value, -DTYPE_MAX, DTYPE_MAX);
}

// See stats.py for the order of a tally.
struct Tally {
  double signal = 0, noise = 0;
  unsigned finite = 0, clipped = 0, flushed = 0;
  float largest = 0, smallest = FLOAT_MAX;

  __device__ void add(float x, float restored, bool was_clipped) {
    if constexpr (DTYPE != FLOAT32) restored = widen(narrow(restored, 0.0f), false);
    const double value = x, error = x - restored;
    signal = fma(value, value, signal), noise = fma(error, error, noise);
    finite += 1, clipped += was_clipped, flushed += restored == 0.0f && x != 0.0f;
  }

  __device__ void publish(double* tally) const {
    __shared__ double warps[WARPS][7];
    const double own[7] = {signal, noise, (double)finite, (double)clipped, (double)flushed, largest, smallest};
    auto join = [](int k, double a, double b) { return k < 5 ? a + b : k == 5 ? fmax(a, b) : fmin(a, b); };
    for (int k = 0; k < 7; ++k) {
      double total = own[k];
      for (int step = 16; step; step /= 2) total = join(k, total, __shfl_xor_sync(~0u, total, step));
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32][k] = total;
    }
    __syncthreads();
    const int k = threadIdx.x;
    if (k >= 7) return;
    double total = warps[0][k];
    for (int warp = 1; warp < WARPS; ++warp) total = join(k, total, warps[warp][k]);
    if (k < 5) atomicAdd(tally + k, total);
    else if (k == 5) atomicMax((i64*)tally + k, __double_as_longlong(total));
    else atomicMin((i64*)tally + k, __double_as_longlong(total));
  }
};

// `grids` has one grid for the pack or, under COLUMNS and STACKS, one for each element.
__device__ void quantize_pack(const Job& job, i64 index, const Pack& pack, const Grid* grids, const Noise& noise, Tally& tally) {
  float results[PACK];
  u64 unclipped = 0;
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    const Grid& grid = grids[LAYOUT == COLUMNS || LAYOUT == STACKS ? k : 0];
    const float x = element(pack, k), scaled = x * grid.multiplier;
    const float level = round_to_level(job, grid, scaled, noise.uniform(job, index, k));
    const float restored = restore(job, grid, level);
    const bool finite = fabsf(x) <= FLOAT_MAX, clipped = is_clipped(job, grid, x, scaled);
    results[k] = !finite ? x : OUTPUT == LEVELS ? level : restored;
    unclipped |= (u64)!(finite && clipped) << 8 * k;
    if constexpr (TALLY) {
      if (finite) tally.add(x, restored, clipped);
      tally.largest = fmaxf(tally.largest, grid.threshold);
      tally.smallest = fminf(tally.smallest, grid.threshold);
    }
  }
  if constexpr (OUTPUT != NOTHING) store(job, index, results);
  if constexpr (MASK && PACK == 8) ((u64*)job.unclipped)[index] = unclipped;
  if constexpr (MASK && PACK == 4) ((unsigned*)job.unclipped)[index] = unclipped;
  if constexpr (MASK && PACK == 1) job.unclipped[index] = unclipped;
}

// ---- Observing

__device__ void raise_peaks(const Job& job, i64 index, const Extent& extent) {
  for (int s = 0; s < SIDES; ++s) {
    int* peak = job.peaks + index + s * job.side;
    const int value = __float_as_int(extent.magnitude(s)) + 1;
    // Many blocks feed the peak of a channel, and few of them raise it.
    if (extent.found() && (LAYOUT == GROUPS || value > *peak)) atomicMax(peak, value);
  }
}

// The scale that follows from a peak. `state` has a row of `count` floats for each number that the
// observer keeps, and is updated; its first row holds the scales.
__device__ float observe_peak(int peak, float* state, i64 count, i64 observer, double rate) {
  float scale = __int_as_float(max(peak - 1, 0));
  if (!state) return scale;
  if (!peak) return observer == ABS_MAX ? scale : state[0];
  if (observer == MOVING_AVERAGE) {
    const float total = fminf((float)rate * state[count] + scale, FLOAT_MAX);
    const float weight = (float)rate * state[2 * count] + 1.0f;
    state[count] = total;
    state[2 * count] = weight;
    scale = total / weight;
  } else if (observer == EMA) {
    if (state[count] > 0.0f) scale = fminf((float)rate * state[0] + (float)(1.0 - rate) * scale, FLOAT_MAX);
    state[count] = 1.0f;
  }
  return state[0] = scale;
}

// Called by one thread of each block. `peaks` is a peak and a count of blocks, and is left zeroed.
__device__ void observe_in_last_block(const Job& job) {
  __threadfence();
  if (atomicInc((unsigned*)job.peaks + 1, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence();
  job.scales[0] = observe_peak(atomicExch(job.peaks, 0), job.state, 1, job.observer, job.rate);
}

// ---- Runs: a block takes tiles of adjacent packs, and each of its warps one span of a tile

constexpr int SPAN = DEPTH * 32, TILE = WARPS * SPAN;

__device__ i64 span_start(i64 tile) { return tile * TILE + threadIdx.x / 32 * SPAN; }

__device__ void load_span(const Job& job, i64 first, Pack* packs) {
  for (int d = 0; d < DEPTH; ++d) packs[d] = load(job, first + d * 32, first + d * 32 < job.packs);
}

struct Place {
  u64 scale, left;  // a pack's scale, and the packs from it to the end of its run

  __device__ Place(const Job& job, u64 index) {
    const u64 run = job.run.quotient(index);
    scale = LAYOUT == CHANNELS ? run - job.count.quotient(run) * job.count.value : run;
    left = (run + 1) * job.run.value - index;
  }
};

__device__ void measure_span(const Job& job, i64 start, const Pack* packs) {
  const int lane = threadIdx.x % 32;
  if (const Place place(job, start); place.left >= SPAN) {
    Extent extent = Extent::empty();
    for (int d = 0; d < DEPTH; ++d) extent.add(packs[d]);
    extent.share_among(32);
    if (lane == 0) raise_peaks(job, place.scale, extent);
    return;
  }
#pragma unroll
  for (int d = 0; d < DEPTH; ++d) {
    const Place place(job, start + d * 32 + lane);
    const int reach = place.left < 32 ? place.left : 32;
    Extent extent = Extent::empty();
    extent.add(packs[d]);
    for (int step = 1; step < 32; step *= 2) {
      for (float& side : extent.sides) {
        const float other = __shfl_down_sync(~0u, side, step);
        if (step < reach) side = fmaxf(side, other);
      }
    }
    if (lane == 0 || place.left == job.run.value) raise_peaks(job, place.scale, extent);
  }
}

__device__ void measure_runs(const Job& job) {
  const int lane = threadIdx.x % 32;
  Extent overall = Extent::empty();
  // Backwards: the end was written last, and the start is quantized first, so both are in cache.
  for (i64 tile = (job.packs - 1) / TILE - blockIdx.x; tile >= 0; tile -= gridDim.x) {
    Pack packs[DEPTH];
    load_span(job, span_start(tile) + lane, packs);
    if constexpr (LAYOUT != TENSOR) measure_span(job, span_start(tile), packs);
    else for (const Pack& pack : packs) overall.add(pack);
  }
  if constexpr (LAYOUT == TENSOR) {
    __shared__ Extent warps[WARPS];
    overall.share_among(32);
    if (lane == 0) warps[threadIdx.x / 32] = overall;
    __syncthreads();
    for (int warp = 0; warp < WARPS; ++warp) overall.add(warps[warp]);
    if (threadIdx.x != 0) return;
    raise_peaks(job, 0, overall);
    if (job.scales) observe_in_last_block(job);
  }
}

__device__ void quantize_runs(const Job& job, Tally& tally) {
  for (i64 tile = blockIdx.x; tile * TILE < job.packs; tile += gridDim.x) {
    const i64 first = span_start(tile) + threadIdx.x % 32;
    Pack packs[DEPTH];
    load_span(job, first, packs);
    const Noise noise(job);
    Grid grids[DEPTH];
    if constexpr (OWN_SCALES != 0) {
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        Extent extent = Extent::empty();
        extent.add(packs[d]);
        extent.share_among(GROUP_PACKS);
        grids[d] = own_grid(job, extent, threadIdx.x % GROUP_PACKS == 0, (u64)(first + d * 32) / GROUP_PACKS);
      }
    } else if (const Place place(job, min(span_start(tile), job.packs - 1)); LAYOUT == TENSOR || place.left >= SPAN) {
      const Grid common = grid_of(job, scales_at(job, LAYOUT == TENSOR ? 0 : place.scale));
      for (Grid& grid : grids) grid = common;
    } else {
      Extent scales[DEPTH];  // loaded together, since a division's branch would keep the loads apart
      for (int d = 0; d < DEPTH; ++d) scales[d] = scales_at(job, first + d * 32 < job.packs ? Place(job, first + d * 32).scale : 0);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) grids[d] = grid_of(job, scales[d]);
    }
#pragma unroll
    for (int d = 0; d < DEPTH; ++d)
      if (first + d * 32 < job.packs) quantize_pack(job, first + d * 32, packs[d], grids + d, noise, tally);
  }
}

// ---- Columns: a block takes a strip of 32 packs, down a chunk of one slab's rows

struct Strip {
  i64 first, end, stride;  // this thread's packs
  i64 scale;               // of the column that this thread looks after, or -1

  __device__ Strip(const Job& job) {
    const unsigned strips = (job.width + 31) / 32, strip = blockIdx.x % strips, band = blockIdx.x / strips;
    const i64 slab = band / (unsigned)job.chunks, row = band % (unsigned)job.chunks * job.chunk;
    const i64 pack = strip * 32ll + threadIdx.x % 32, column = strip * 32ll * PACK + threadIdx.x;
    first = (slab * job.rows + row + threadIdx.x / 32) * job.width + pack;
    end = pack < job.width ? min((slab * job.rows + min(row + job.chunk, job.rows)) * job.width, job.packs) : 0;
    stride = WARPS * job.width;
    const bool keeper = threadIdx.x < 32 * PACK && column < job.width * PACK;
    scale = keeper ? (slab - (i64)job.count.quotient(column)) * (i64)job.count.value + column : -1;
  }

  template <class Visit>
  __device__ void walk(const Job& job, Visit visit) const {
    for (i64 index = first; index < end; index += DEPTH * stride) {
      Pack packs[DEPTH];
      for (int d = 0; d < DEPTH; ++d) packs[d] = load(job, index + d * stride, index + d * stride < end);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (index + d * stride < end) visit(index + d * stride, packs[d]);
    }
  }

  // That of the column which this thread looks after.
  __device__ Extent extent(const Job& job) const {
    __shared__ Extent warps[WARPS][32 * PACK + 32];  // padded, against bank conflicts
    Extent columns[PACK];
    for (Extent& column : columns) column = Extent::empty();
    walk(job, [&](i64, const Pack& pack) {
      for (int k = 0; k < PACK; ++k) columns[k].add(element(pack, k));
    });
    for (int k = 0; k < PACK; ++k) warps[threadIdx.x / 32][threadIdx.x % 32 * (PACK + 1) + k] = columns[k];
    __syncthreads();
    Extent result = Extent::empty();
    for (int warp = 0; warp < WARPS && scale >= 0; ++warp)
      result.add(warps[warp][threadIdx.x + threadIdx.x / PACK]);
    return result;
  }
};

__device__ void quantize_columns(const Job& job, Tally& tally) {
  __shared__ Grid shared[32 * PACK + 32];
  const Strip strip(job);
  const Noise noise(job);
  const Extent extent = OWN_SCALES ? strip.extent(job) : Extent::empty();
  if (strip.scale >= 0)
    shared[threadIdx.x + threadIdx.x / PACK] =
        OWN_SCALES ? own_grid(job, extent, true, strip.scale) : grid_of(job, scales_at(job, strip.scale));
  __syncthreads();
  Grid grids[PACK];
  for (int k = 0; k < PACK; ++k) grids[k] = shared[threadIdx.x % 32 * (PACK + 1) + k];
  strip.walk(job, [&](i64 index, const Pack& pack) { quantize_pack(job, index, pack, grids, noise, tally); });
}

// ---- Stacks: a thread takes one pack from each row of a slab. `run` is the packs in a row.

__device__ void quantize_stacks(const Job& job, Tally& tally) {
  const u64 stack = (u64)blockIdx.x * THREADS + threadIdx.x;
  const i64 first = stack + job.run.quotient(stack) * job.run.value * (GROUP_PACKS - 1);
  if (first >= job.packs) return;
  Pack packs[GROUP_PACKS];
#pragma unroll
  for (int row = 0; row < GROUP_PACKS; ++row) packs[row] = load(job, first + row * job.run.value, true);
  const Noise noise(job);
  Grid grids[PACK];
#pragma unroll
  for (int k = 0; k < PACK; ++k) {
    Extent extent = Extent::empty();
#pragma unroll
    for (const Pack& pack : packs) extent.add(element(pack, k));
    grids[k] = own_grid(job, extent, true, stack * PACK + k);
  }
#pragma unroll
  for (int row = 0; row < GROUP_PACKS; ++row) quantize_pack(job, first + row * job.run.value, packs[row], grids, noise, tally);
}

extern "C" __global__ void __launch_bounds__(THREADS) measure(const Job job) {
  if constexpr (LAYOUT == COLUMNS) {
    const Strip strip(job);
    raise_peaks(job, strip.scale, strip.extent(job));
  } else {
    measure_runs(job);
  }
}

// Turns peaks into scales, in place.
extern "C" __global__ void observe(int* peaks, float* state, i64 count, i64 observer, double rate) {
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) peaks[i] = __float_as_int(observe_peak(peaks[i], state ? state + i : state, count, observer, rate));
}

// A stack would take so many registers that one block filled a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, LAYOUT == STACKS ? 2 : 0) quantize(const Job job) {
  Tally tally;
  if constexpr (LAYOUT == COLUMNS) quantize_columns(job, tally);
  else if constexpr (LAYOUT == STACKS) quantize_stacks(job, tally);
  else quantize_runs(job, tally);
  if constexpr (TALLY) tally.publish(job.tally);
}
