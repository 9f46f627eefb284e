// Statistics of a tensor in one pass. `reference.py` states the same in PyTorch, and `row.py`
// names the words of the result. No float is added atomically, so a result repeats bit for bit.

#ifndef ELEMENT
#define ELEMENT Float32
#endif
#ifndef STRIDED
#define STRIDED 0
#endif
#ifndef JOBS
#define JOBS 0  // if not 0, a launch scans up to so many dense tensors
#endif
#ifndef HISTOGRAM
#define HISTOGRAM 0
#endif
#ifndef FINGERPRINT
#define FINGERPRINT 0
#endif
#ifndef THREADS
#define THREADS 512
#endif
#ifndef LOADS
#define LOADS 4  // 16-byte loads that a thread has in flight: its tile
#endif
#ifndef RESIDENT
#define RESIDENT 2  // blocks on a multiprocessor
#endif

#if __CUDA_ARCH__ >= 800
#define AMPERE true
#else
#define AMPERE false
#endif

typedef long long i64;
typedef unsigned long long u64;

enum { MIN, MAX, MEAN, SQUARES, PRINT, COUNTS };  // words of a row
enum { ZERO, NOT_A_NUMBER, INFINITE, OVER_16, FLUSH_16, OVER_8, FLUSH_8, BINS };  // from COUNTS on
constexpr int LOWEST_EXPONENT = -149, HIGHEST_EXPONENT = 127;
constexpr int TALLIES = BINS + (HISTOGRAM ? HIGHEST_EXPONENT - LOWEST_EXPONENT + 1 : 0);
// Where rounding to float16 and to float8 e4m3 gives zero (at or below) or leaves the range.
constexpr float TINY_16 = 0x1p-25f, TINY_8 = 0x1p-10f, HUGE_16 = 65520.f, HUGE_8 = 464.f;

// `Real` holds every value of the type. The 16-bit floats also work on two values a word,
// so they give those limits as the largest bits that stay at or below them.
struct Float32 {
  typedef unsigned Bits;
  typedef float Real;
  static __device__ Real decode(Bits bits, const float*) { return __uint_as_float(bits); }
};
struct BFloat16 {
  typedef unsigned short Bits;
  typedef float Real;
  enum { TINY_16 = 0x3300, TINY_8 = 0x3a80, HUGE_16 = 0x477f, HUGE_8 = 0x43e8 };
  static __device__ Real decode(Bits bits, const float*) { return __uint_as_float(bits * 0x10000u); }
  static __device__ void widen(unsigned pair, unsigned& low, unsigned& high) {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(low) : "r"(pair));
    asm("max.bf16x2 %0, %0, %1;" : "+r"(high) : "r"(pair));
  }
};
struct Float16 {
  typedef unsigned short Bits;
  typedef float Real;
  enum { TINY_16 = 0, TINY_8 = 0x1400, HUGE_16 = 0x7bff, HUGE_8 = 0x5f40 };
  static __device__ Real decode(Bits bits, const float*) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static __device__ void widen(unsigned pair, unsigned& low, unsigned& high) {
    asm("min.f16x2 %0, %0, %1;" : "+r"(low) : "r"(pair));
    asm("max.f16x2 %0, %0, %1;" : "+r"(high) : "r"(pair));
  }
};
struct Byte {  // every one-byte type, the float8 family included
  typedef unsigned char Bits;
  typedef float Real;
  static __device__ Real decode(Bits bits, const float* table) { return table[bits]; }
};
struct Float64 {
  typedef u64 Bits;
  typedef double Real;
  static __device__ Real decode(Bits bits, const float*) { return __longlong_as_double(bits); }
};
template <class Unsigned, class Value> struct Integer {
  typedef Unsigned Bits;
  typedef double Real;
  static __device__ Real decode(Bits bits, const float*) { return (Value)bits; }
};

typedef ELEMENT Element;
typedef Element::Bits Bits;
typedef Element::Real Real;
constexpr int WIDTH = 16 / sizeof(Bits), TILE = WIDTH * LOADS;

struct alignas(16) Vector {
  unsigned words[4];
  __device__ Bits operator[](int i) const {
    return words[i * sizeof(Bits) / 4] >> (i * sizeof(Bits) % 4 * 8);
  }
};

// Where an element lies in memory, and its row-major position in the tensor.
struct Place { i64 offset, position; };

#if STRIDED
struct Layout {
  i64 dims;
  struct { i64 size, stride, step; } dim[8];  // in memory order, innermost first
  __device__ i64 step() const { return dim[0].step; }
  __device__ Place locate(u64 index) const {
    Place place = {0, 0};
#pragma unroll 1
    for (int d = 0; d < dims; ++d) {
      const u64 size = dim[d].size, outer = d + 1 < dims ? index / size : 0;
      place.offset += (index - outer * size) * dim[d].stride;
      place.position += (index - outer * size) * dim[d].step;
      index = outer;
    }
    return place;
  }
};
#else
struct Layout {
  i64 dims;
  __device__ i64 step() const { return 1; }
  __device__ Place locate(i64 index) const { return {index, index}; }
};
#endif

template <class T> __device__ T down(T value, int by) { return __shfl_down_sync(~0u, value, by); }

// Sums of x - pivot and of its square. The pivot is one of the values, so a large mean cancels
// before anything is rounded.
struct Summary {
  double count, pivot, sum, squares;
  Real low, high;

  static __device__ Summary empty() {
    const Real infinity = __uint_as_float(0x7f800000);
    return {0, 0, 0, 0, infinity, -infinity};
  }
  __device__ void merge(const Summary& other) {
    if (count == 0) pivot = other.pivot;
    const double shift = other.pivot - pivot, moved = other.count * shift;
    squares += other.squares + shift * (2 * other.sum + moved);
    sum += other.sum + moved;
    count += other.count;
    low = other.low < low ? other.low : low;
    high = other.high > high ? other.high : high;
  }
  __device__ void merge_lanes(int lanes) {
    for (int by = lanes / 2; by; by /= 2) {
      merge({down(count, by), down(pivot, by), down(sum, by), down(squares, by), down(low, by),
             down(high, by)});
    }
  }
  // Leaves the block's summary with its first thread.
  __device__ void merge_block(Summary* warps) {
    merge_lanes(32);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = *this;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    *this = warps[threadIdx.x % (THREADS / 32)];
    merge_lanes(THREADS / 32);
  }
};

typedef Vector Tile[LOADS];

// How many values of a tile of 16-bit floats exceed `limit` in magnitude, four at a time: the sum
// carries into the sign bit, which `prmt` spreads over a byte.
__device__ int count_above(const Tile& tile, unsigned limit) {
  const unsigned carry = (0x7fff - limit) * 0x10001;
  int total = 0;
#pragma unroll
  for (int i = 0; i < 4 * LOADS; i += 2) {
    const unsigned* words = &tile[i / 4].words[i % 4];
    const unsigned a = (words[0] & 0x7fff7fff) + carry, b = (words[1] & 0x7fff7fff) + carry;
    int signs;
    asm("prmt.b32 %0, %1, %2, 0xfdb9;" : "=r"(signs) : "r"(a), "r"(b));
    total = __dp4a(signs, -1, total);
  }
  return total;
}

__device__ int count_above(const float (&x)[TILE], float limit) {
  float total = 0;  // the float units have room to spare
#pragma unroll
  for (int i = 0; i < TILE; ++i) total += fabsf(x[i]) > limit ? 1.f : 0.f;
  return total;
}

struct Scan {
  const float* table;
  unsigned* tallies;  // the block's: rare counts go straight there
  Summary summary = Summary::empty();
  int nonzero = 0, above_16 = 0, above_8 = 0;  // finite values only
  u64 print = 0;

  __device__ void add_extras(Bits bits, Real value, i64 position) {
    if (FINGERPRINT) {  // SplitMix64
      u64 z = bits + (position + 1) * 0x9e3779b97f4a7c15ull;
      z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
      z = (z ^ z >> 27) * 0x94d049bb133111ebull;
      print += z ^ z >> 31;
    }
    if (HISTOGRAM && value != 0 && value - value == 0) {
      int exponent = (__float_as_uint(value) >> 23 & 0xff) - 127;
      if (sizeof(Real) == 8 || exponent == -127) {
        exponent = (int)(__double_as_longlong(value) >> 52 & 0x7ff) - 1023;
        exponent = min(max(exponent, LOWEST_EXPONENT), HIGHEST_EXPONENT);
      }
      atomicAdd(&tallies[BINS + exponent - LOWEST_EXPONENT], 1u);
    }
  }

  __device__ void add_one(Bits bits, i64 position) {
    const Real value = Element::decode(bits, table), size = fabs(value);
    add_extras(bits, value, position);
    if (value - value != 0) {
      atomicAdd(&tallies[value != value ? NOT_A_NUMBER : INFINITE], 1u);
      return;
    }
    summary.merge({1, value, 0, 0, value, value});
    nonzero += size > 0, above_16 += size > TINY_16, above_8 += size > TINY_8;
    if (size > HUGE_8) atomicAdd(&tallies[OVER_8], 1u);
    if (size >= HUGE_16) atomicAdd(&tallies[OVER_16], 1u);
  }

  template <class Values, class Limit>
  __device__ void count(const Values& values, float largest, Limit tiny_16, Limit tiny_8,
                        Limit huge_16, Limit huge_8) {
    nonzero += count_above(values, 0);
    above_16 += count_above(values, tiny_16);
    above_8 += count_above(values, tiny_8);
    if (largest > HUGE_8) atomicAdd(&tallies[OVER_8], (unsigned)count_above(values, huge_8));
    if (largest >= HUGE_16) atomicAdd(&tallies[OVER_16], (unsigned)count_above(values, huge_16));
  }

  // The fast path, in float32. Declines a tile that holds a NaN or an infinity.
  template <class E> __device__ bool add_tile(const Tile& tile) {
    constexpr bool PAIRS = sizeof(typename E::Bits) == 2;
    float x[TILE];
#pragma unroll
    for (int i = 0; i < TILE; ++i) x[i] = E::decode(tile[i / WIDTH][i % WIDTH], table);
    float low = x[0], high = x[0];
    if constexpr (PAIRS && AMPERE) {
      unsigned lows = tile[0].words[0], highs = lows;
#pragma unroll
      for (int i = 1; i < 4 * LOADS; ++i) E::widen(tile[i / 4].words[i % 4], lows, highs);
      low = fminf(E::decode(lows, table), E::decode(lows >> 16, table));
      high = fmaxf(E::decode(highs, table), E::decode(highs >> 16, table));
    } else {
#pragma unroll
      for (int i = 1; i < TILE; ++i) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
    }

    // A power of two brings the tile near 1, where squares neither overflow nor vanish.
    const float largest = fmaxf(-low, high);
    const unsigned exponent = min(max(__float_as_uint(largest) >> 23 & 0xff, 1u), 253u);
    const float scale = __uint_as_float((254 - exponent) << 23), start = -x[0] * scale;
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 1; i < TILE; ++i) {
      const float distance = fmaf(x[i], scale, start);
      sum += distance, squares = fmaf(distance, distance, squares);
    }
    if (sum - sum != 0) return false;
    const double unit = __longlong_as_double((i64)(exponent + 1023 - 127) << 52);
    summary.merge({TILE, x[0], sum * unit, squares * unit * unit, low, high});

    if constexpr (PAIRS) count(tile, largest, E::TINY_16, E::TINY_8, E::HUGE_16, E::HUGE_8);
    else count(x, largest, TINY_16, TINY_8, HUGE_16 - 0x1p-8f, HUGE_8);
    return true;
  }
};

// After `head` elements come `rounds` x THREADS tiles that can be read 16 bytes at a time.
// The head and whatever follows the tiles are read one by one. `row` starts zeroed.
// This is block `own` of the tensor's `blocks`. They count themselves in `finished`, and the last
// one sets that back to 0.
__device__ __forceinline__ void
scan_tensor(const Bits* __restrict__ data, i64 size, i64 head, i64 rounds, const float* table,
            u64* row, u64* finished, Summary* summaries, const Layout& layout, unsigned own,
            unsigned blocks) {
  __shared__ unsigned tallies[TALLIES];
  __shared__ Summary warps[THREADS / 32];
  __shared__ u64 print;
  __shared__ bool last;
  for (int i = threadIdx.x; i < TALLIES; i += THREADS) tallies[i] = 0;
  if (threadIdx.x == 0) print = 0;
  __syncthreads();

  Scan scan = {table, tallies};
  if constexpr (sizeof(Real) == 4) {
    // From the end, which the op that made the tensor has just left in the L2 cache.
    for (i64 round = rounds - 1 - own; round >= 0; round -= blocks) {
      const i64 first = head + round * (THREADS * TILE) + threadIdx.x * WIDTH;
      Tile tile;
      i64 positions[LOADS];
#pragma unroll
      for (int v = 0; v < LOADS; ++v) {
        const Place place = layout.locate(first + v * (THREADS * WIDTH));
        tile[v] = *(const Vector*)(data + place.offset), positions[v] = place.position;
      }
      if (scan.add_tile<Element>(tile)) {
#pragma unroll
        for (int i = 0; i < TILE; ++i) {
          const Bits bits = tile[i / WIDTH][i % WIDTH];
          const i64 position = positions[i / WIDTH] + i % WIDTH * layout.step();
          scan.add_extras(bits, Element::decode(bits, table), position);
        }
        continue;
      }
#pragma unroll 1
      for (int v = 0; v < LOADS; ++v) {
        const Place place = layout.locate(first + v * (THREADS * WIDTH));
#pragma unroll 1
        for (int i = 0; i < WIDTH; ++i) {
          scan.add_one(data[place.offset + i], place.position + i * layout.step());
        }
      }
    }
  }
  const i64 tiled = rounds * (THREADS * TILE), threads = (i64)blocks * THREADS;
  for (i64 i = (i64)own * THREADS + threadIdx.x; i < size - tiled; i += threads) {
    const Place place = layout.locate(i < head ? i : i + tiled);
    scan.add_one(data[place.offset], place.position);
  }

  Summary& summary = scan.summary;
  atomicAdd(&tallies[ZERO], (unsigned)summary.count - scan.nonzero);
  atomicAdd(&tallies[FLUSH_16], (unsigned)(scan.nonzero - scan.above_16));
  atomicAdd(&tallies[FLUSH_8], (unsigned)(scan.nonzero - scan.above_8));
  if (FINGERPRINT) {
    for (int by = 16; by; by /= 2) scan.print += __shfl_down_sync(~0u, scan.print, by);
    if (threadIdx.x % 32 == 0) atomicAdd(&print, scan.print);
  }
  summary.merge_block(warps);
  for (int i = threadIdx.x; i < TALLIES; i += THREADS) {
    if (tallies[i]) atomicAdd(&row[COUNTS + i], (u64)tallies[i]);
  }
  if (FINGERPRINT && threadIdx.x == 0) atomicAdd(&row[PRINT], print);

  if (blocks > 1) {
    if (threadIdx.x == 0) {
      summaries[own] = summary;
      __threadfence();
      last = atomicAdd(finished, 1ull) == blocks - 1;
      if (last) *finished = 0, __threadfence();
    }
    __syncthreads();
    if (!last) return;
    summary = Summary::empty();
    for (int i = threadIdx.x; i < blocks; i += THREADS) {
      const volatile Summary& block = summaries[i];
      summary.merge({block.count, block.pivot, block.sum, block.squares, block.low, block.high});
    }
    summary.merge_block(warps);
  }
  if (threadIdx.x == 0 && summary.count > 0) {
    const double shift = summary.sum / summary.count;
    row[MIN] = __double_as_longlong(summary.low);
    row[MAX] = __double_as_longlong(summary.high);
    row[MEAN] = __double_as_longlong(summary.pivot + shift);
    row[SQUARES] = __double_as_longlong(summary.squares - summary.sum * shift);
  }
}

#if JOBS
struct Job {
  const Bits* data;
  i64 size, head, rounds;
  u64* row;
  i64 last_block;  // its blocks follow those of the job before
};
struct Jobs {
  const float* table;
  u64* finished;       // for each job
  Summary* summaries;  // for each block
  Job job[JOBS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
tensor_stats(const __grid_constant__ Jobs jobs) {
  int at = 0;
  while (jobs.job[at].last_block <= blockIdx.x) ++at;
  const Job& job = jobs.job[at];
  const unsigned first = at ? jobs.job[at - 1].last_block : 0;
  scan_tensor(job.data, job.size, job.head, job.rounds, jobs.table, job.row, jobs.finished + at,
              jobs.summaries + first, Layout{1}, blockIdx.x - first, job.last_block - first);
}
#else
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
tensor_stats(const Bits* __restrict__ data, i64 size, i64 head, i64 rounds, const float* table,
             u64* row, u64* finished, Summary* summaries, const __grid_constant__ Layout layout) {
  scan_tensor(data, size, head, rounds, table, row, finished, summaries, layout, blockIdx.x, gridDim.x);
}
#endif
