// Counts NaN, +inf and -inf. reference.py does the same in PyTorch; kernels.py has the same structs.
//
// A block first only asks whether its tiles hold an exponent of all ones, which costs no more
// than reading them. If they do, it reads them again, element by element.

typedef unsigned long long u64;
typedef unsigned int u32;

constexpr int THREADS = 256, LOADS = 4;
constexpr u64 TILE_VECTORS = THREADS * LOADS;
constexpr int ROW_WORDS = 16, MAX_DIMS = 16;

enum Format { F32, F16, BF16, F64, E5M2, E4M3FN, FNUZ, E8M0 };
enum Kind { NAN_ = 0, POSINF = 1, NEGINF = 2, ZERO, OTHER };
// The bits of `code` above the format's three. Bits 8 to 10 hold the kinds that raise no alarm.
constexpr u64 COMPLEX = 8, NEGATE_REAL = 16, NEGATE_IMAGINARY = 32;

struct Slot {
  u64 counts[3];
  u64 mixed;      // a finite value other than zero lies near the non-finite ones
  u64 lowest[3];  // ~(index << 2 | kind), so that zero means none
  u64 rows[ROW_WORDS];  // a bitmap, or with more rows than bits a set of row + 1
};

// Dense memory, in which the dimensions [outer, a, b, inner] may be stored with a and b swapped.
struct Entry {
  u64 address, count, code, swap, inner;  // code: first dimension << 16; swap: a << 32 | b
  u64 last_block;                         // its blocks follow those of the entry before
};

struct Header {
  Slot* slots;  // or null, if the alarm is all that is wanted
  float* alarm;
  u64 samples, entries;
};

template <int N> struct Job {
  Header header;
  Entry entry[N];
};

struct Strided {
  Header header;
  u64 address, count, code, dims;
  u64 size[MAX_DIMS], stride[MAX_DIMS];  // innermost first; strides in bytes
};

__device__ __forceinline__ int real_bytes(u32 format) {
  return format == F32 ? 4 : format == F64 ? 8 : format <= BF16 ? 2 : 1;
}

__device__ __forceinline__ int ieee_kind(u64 bits, u64 sign, u64 infinity, bool negate) {
  u64 magnitude = bits & (sign - 1);
  if (magnitude < infinity) return magnitude ? OTHER : ZERO;
  return magnitude > infinity ? NAN_ : ((bits & sign) != 0) != negate ? NEGINF : POSINF;
}

__device__ __forceinline__ int real_kind(u64 at, u32 format, bool negate) {
  switch (format) {
    case F32: return ieee_kind(*(const u32*)at, 1u << 31, 0x7f800000, negate);
    case F16: return ieee_kind(*(const unsigned short*)at, 0x8000, 0x7c00, negate);
    case BF16: return ieee_kind(*(const unsigned short*)at, 0x8000, 0x7f80, negate);
    case F64: return ieee_kind(*(const u64*)at, 1ull << 63, 0x7ffull << 52, negate);
  }
  u32 byte = *(const unsigned char*)at;
  if (format == E5M2) return ieee_kind(byte, 0x80, 0x7c, negate);
  if (format == E8M0) return byte == 0xff ? NAN_ : OTHER;
  if (format == FNUZ) return byte == 0x80 ? NAN_ : byte ? OTHER : ZERO;
  return (byte & 0x7f) == 0x7f ? NAN_ : byte & 0x7f ? OTHER : ZERO;
}

__device__ __forceinline__ int element_kind(u64 at, u64 code) {
  u32 format = code & 7;
  int real = real_kind(at, format, code & NEGATE_REAL);
  if (!(code & COMPLEX)) return real;
  int imaginary = real_kind(at + real_bytes(format), format, code & NEGATE_IMAGINARY);
  int worse = min(real, imaginary);
  return worse < ZERO ? worse : max(real, imaginary);
}

// Keeps the three largest keys, whatever the order in which threads offer them.
__device__ void offer(u64* largest, u64 key) {
  for (int i = 0; i < 3 && key > *(volatile u64*)(largest + 2); ++i)
    key = min(key, atomicMax(largest + i, key));
}

__device__ void add_row(u64* rows, u64 row, u64 samples) {
  if (samples <= 64 * ROW_WORDS) {
    u64 bit = 1ull << row % 64;
    if (!(*(volatile u64*)(rows + row / 64) & bit)) atomicOr(rows + row / 64, bit);
    return;
  }
  for (int i = 0; i < ROW_WORDS; ++i) {
    u64 held = *(volatile u64*)(rows + i);
    if (!held) held = atomicCAS(rows + i, 0, row + 1);
    if (!held || held == row + 1) return;
  }
}

// What one thread has seen. Every thread of the block makes one and calls `finish`.
struct Census {
  Slot* block;
  u64 samples, row_size, row_start = 0, row_end = 0, floor = 0;
  u64 nan = 0, posinf = 0, neginf = 0;
  bool mixed = false;

  __device__ Census(Slot* shared, const Header& header, u64 count, u64 code) : block(shared) {
    samples = header.samples;
    bool by_sample = samples && code >> 16 && (code >> 16) % samples == 0;
    row_size = by_sample ? count / samples : 0;
    __syncthreads();
    if (threadIdx.x < sizeof(Slot) / 8) ((u64*)block)[threadIdx.x] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ bool is_bad(int kind) {
    nan += kind == NAN_, posinf += kind == POSINF, neginf += kind == NEGINF;
    mixed |= kind == OTHER;
    return kind < ZERO;
  }

  __device__ __forceinline__ void locate(u64 index, int kind) {
    u64 key = ~(index << 2 | kind);
    if (key > floor) {
      offer(block->lowest, key);
      floor = max(floor, *(volatile u64*)(block->lowest + 2));
    }
    if (row_size && (index < row_start || index >= row_end)) {
      u64 row = index / row_size;
      row_start = row * row_size, row_end = row_start + row_size;
      add_row(block->rows, row, samples);
    }
  }

  __device__ void finish(Slot* slot, float* alarm, u64 code) {
    u64 sums[4] = {nan, posinf, neginf, mixed};
    for (int i = 0; i < 4; ++i) {
      for (int lanes = 16; lanes; lanes /= 2) sums[i] += __shfl_down_sync(~0u, sums[i], lanes);
      if (threadIdx.x % 32 == 0 && sums[i]) atomicAdd((u64*)block + i, sums[i]);
    }
    __syncthreads();
    u32 t = threadIdx.x;
    if (alarm && t < 3 && block->counts[t] && !(code >> (8 + t) & 1)) *alarm = 1.0f;
    if (!slot || !(block->counts[0] | block->counts[1] | block->counts[2])) return;
    if (t < 4 && ((u64*)block)[t]) atomicAdd((u64*)slot + t, ((u64*)block)[t]);
    if (t >= 32 && t < 35) offer(slot->lowest, block->lowest[t - 32]);
    if (t >= 64 && t < 64 + ROW_WORDS && block->rows[t - 64]) {
      if (samples <= 64 * ROW_WORDS) atomicOr(slot->rows + t - 64, block->rows[t - 64]);
      else add_row(slot->rows, block->rows[t - 64] - 1, samples);
    }
  }
};

template <typename Index>
__device__ __forceinline__ Index unswapped(Index offset, Index a, Index b, Index inner) {
  Index rest = offset / inner, at_a = rest % a, at_b = rest / a % b, outer = rest / a / b;
  return ((outer * a + at_a) * b + at_b) * inner + offset % inner;
}

__device__ __forceinline__ u64 logical_index(const Entry& e, u64 offset) {
  if (!e.swap) return offset;
  if (e.count >> 32) return unswapped<u64>(offset, e.swap >> 32, (u32)e.swap, e.inner);
  return unswapped<u32>(offset, e.swap >> 32, e.swap, e.inner);
}

// The offset up to which elements after `offset` can add neither a lowest index nor a row.
__device__ __forceinline__ u64 nothing_new_until(const Census& census, const Entry& e, u64 offset) {
  u64 shuffled = e.swap ? (e.swap >> 32) * (u32)e.swap * e.inner : 1;  // indices move within these
  if (~((offset - offset % shuffled) << 2) > census.floor || census.row_size % shuffled) return 0;
  return census.row_size ? census.row_end : ~0ull;
}

// `FORMAT` is -1 unless the elements are real and known to have that format.
template <int FORMAT>
__device__ __noinline__ void count_tiles(Header header, Entry e, Slot* slot, u32 tile, u32 blocks) {
  __shared__ Slot shared;
  Census census(&shared, header, e.count, e.code);
  if (slot) census.floor = *(volatile u64*)(slot->lowest + 2);
  u64 code = FORMAT < 0 ? e.code : FORMAT, quiet_until = slot ? 0 : ~0ull;
  u64 bytes = real_bytes(code & 7) << (code & COMPLEX ? 1 : 0);
  u64 per_tile = TILE_VECTORS * 16 / bytes, before = e.address % 16 / bytes;
  for (u64 start = tile * per_tile; start < before + e.count; start += blocks * per_tile) {
    u64 end = min(start + per_tile, before + e.count) - before;
    bool asked = false;
    for (u64 at = max(start, before) - before + threadIdx.x; at < end; at += LOADS * THREADS) {
      int kinds[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        u64 offset = at + i * THREADS;
        kinds[i] = offset < end ? element_kind(e.address + offset * bytes, code) : ZERO;
      }
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        u64 offset = at + i * THREADS;
        if (!census.is_bad(kinds[i]) || offset < quiet_until) continue;
        census.locate(logical_index(e, offset), kinds[i]);
        if (!asked) quiet_until = nothing_new_until(census, e, offset);
        asked = true;
      }
    }
  }
  census.finish(slot, header.alarm, e.code);
}

// Adding the lowest bit of an exponent to it carries into the sign only if it is all ones.
__constant__ u32 EXPONENT[8] = {0x7f800000, 0x7c007c00, 0x7f807f80, 0x7ff00000, 0x7c7c7c7c, 0x7f7f7f7f};
__constant__ u32 CARRY[8] = {0x00800000, 0x04000400, 0x00800080, 0x00100000, 0x04040404, 0x01010101};
__constant__ u32 SIGN[8] = {0x80000000, 0x80008000, 0x80008000, 0x80000000, 0x80808080, 0x80808080};

template <int N> __device__ __forceinline__ void scan_dense(const Job<N>& job) {
  u32 n = 0;
  for (u32 high = N == 1 ? 0 : job.header.entries - 1; n < high;) {
    u32 middle = (n + high) / 2;
    if (blockIdx.x < job.entry[middle].last_block) high = middle;
    else n = middle + 1;
  }
  const Entry& e = job.entry[n];
  u32 first_block = n ? job.entry[n - 1].last_block : 0;
  u32 first_tile = blockIdx.x - first_block, blocks = e.last_block - first_block;

  u32 format = e.code & 7;
  u64 bytes = e.count * real_bytes(format) << (e.code & COMPLEX ? 1 : 0);
  // The ends may take in a neighbour's bytes. The exact count leaves those out.
  const uint4* vectors = (const uint4*)(e.address & ~15ull);
  u64 vector_count = (e.address % 16 + bytes + 15) / 16;
  u32 tiles = (vector_count + TILE_VECTORS - 1) / TILE_VECTORS;
  u32 odd = EXPONENT[format], even = format == F64 ? 0 : odd, carry = CARRY[format], seen = 0;
  // Last tile first: the op has just left the end of its output in the cache.
  for (int tile = first_tile + (tiles - 1 - first_tile) / blocks * blocks; tile >= 0; tile -= blocks) {
    u64 at = tile * TILE_VECTORS + threadIdx.x;
    uint4 v[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      v[i] = at + i * THREADS < vector_count ? vectors[at + i * THREADS] : uint4{0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      seen |= ((v[i].x & even) + carry) | ((v[i].y & odd) + carry) |
              ((v[i].z & even) + carry) | ((v[i].w & odd) + carry);
  }
  if (!__syncthreads_or((seen & SIGN[format]) || format >= FNUZ)) return;
  Slot* slot = job.header.slots ? job.header.slots + n : nullptr;
  switch (e.code & 0xff) {
    case F32: return count_tiles<F32>(job.header, e, slot, first_tile, blocks);
    case F16: return count_tiles<F16>(job.header, e, slot, first_tile, blocks);
    case BF16: return count_tiles<BF16>(job.header, e, slot, first_tile, blocks);
    default: return count_tiles<-1>(job.header, e, slot, first_tile, blocks);
  }
}

#define DENSE(N)                                                \
  extern "C" __global__ void __launch_bounds__(THREADS, 4)      \
      dense_##N(const __grid_constant__ Job<N> job) {           \
    scan_dense(job);                                            \
  }
DENSE(1)
DENSE(2)
DENSE(5)
DENSE(80)

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    strided(const __grid_constant__ Strided job) {
  __shared__ Slot shared;
  Census census(&shared, job.header, job.count, job.code);
  u64 all_threads = (u64)gridDim.x * THREADS;
  for (u64 index = blockIdx.x * THREADS + threadIdx.x; index < job.count; index += all_threads) {
    u64 at = job.address, rest = index;
    for (u32 d = 0; d + 1 < job.dims; ++d) {
      u64 size = job.size[d], above = (rest | size) >> 32 ? rest / size : (u32)rest / (u32)size;
      at += (rest - above * size) * job.stride[d];
      rest = above;
    }
    int kind = element_kind(at + rest * job.stride[job.dims - 1], job.code);
    if (census.is_bad(kind) && job.header.slots) census.locate(index, kind);
  }
  census.finish(job.header.slots, job.header.alarm, job.code);
}
