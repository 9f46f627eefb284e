// Kernels over a table of dense tensors, in one launch however many there are. table.py builds it.

typedef unsigned long long u64;
typedef unsigned int u32;

constexpr int THREADS = 256;
constexpr u64 CHUNK_BYTES = 1 << 17;
constexpr int MAX_ROWS = 480;  // a launch takes 4 KiB of parameters

enum Format { F32, F16, BF16, F64 };

struct Row {
  u64 bytes;
  u64 format, tolerated;  // a bit each for NaN, +inf and -inf
  u64 position;           // in the caller's list
  u64 spare;              // the address of its copy, or 0 for one that is all zeros
  u64 last_chunk;         // its chunks follow those of the row before
};
static_assert(sizeof(Row) == 6 * 8, "table.py lists these fields");

// Gradients move at every step, so the addresses come with the launch and not from the table.
struct Job {
  const Row* rows;
  u64 count, chunks;
  double* sums;
  float* flag;
  u64 addresses[MAX_ROWS];
};

struct Chunk {
  Row row;
  u64 address;
  u64 start, end;  // offsets in bytes
};

__device__ __forceinline__ Chunk find_chunk(const Job& job, u64 number) {
  u64 low = 0, high = job.count - 1;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (job.rows[middle].last_chunk > number) high = middle;
    else low = middle + 1;
  }
  Chunk chunk;
  chunk.row = job.rows[low];
  chunk.address = job.addresses[low];
  chunk.start = (number - (low ? job.rows[low - 1].last_chunk : 0)) * CHUNK_BYTES;
  chunk.end = min(chunk.start + CHUNK_BYTES, chunk.row.bytes);
  return chunk;
}

__device__ __forceinline__ float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ double element(u64 at, u32 format) {
  switch (format) {
    case F32: return *(const float*)at;
    case F16: return from_half(*(const unsigned short*)at);
    case BF16: return __uint_as_float((u32)(*(const unsigned short*)at) << 16);
    default: return *(const double*)at;
  }
}

template <int FORMAT> __device__ __forceinline__ float add_squares(float sum, u32 word) {
  if (FORMAT == F32) return fmaf(__uint_as_float(word), __uint_as_float(word), sum);
  float low = FORMAT == F16 ? from_half(word) : __uint_as_float(word << 16);
  float high = FORMAT == F16 ? from_half(word >> 16) : __uint_as_float(word & 0xffff0000u);
  return fmaf(low, low, fmaf(high, high, sum));
}

template <int FORMAT> __device__ __forceinline__ float vector_squares(const uint4* at, u32 count) {
  float sum = 0;
#pragma unroll 8
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    uint4 v = __ldg(at + i);
    sum = add_squares<FORMAT>(add_squares<FORMAT>(sum, v.x), v.y);
    sum = add_squares<FORMAT>(add_squares<FORMAT>(sum, v.z), v.w);
  }
  return sum;
}

// This thread's share of [start, end), element by element and in double precision.
__device__ double exact_squares(const Row& row, u64 start, u64 end, float* alarm) {
  u32 size = row.format == F32 ? 4 : row.format == F64 ? 8 : 2;
  double sum = 0;
  for (u64 at = start + threadIdx.x * size; at < end; at += THREADS * size) {
    double value = element(at, row.format);
    sum += value * value;
    if (!isfinite(value) && !(row.tolerated >> (isnan(value) ? 0 : value > 0 ? 1 : 2) & 1)) *alarm = 1;
  }
  return sum;
}

// Sets `flag` for a non-finite value that is not tolerated, and adds each tensor's sum of squares
// to `sums`, unless that is null. Single precision does for all but a chunk where it overflows.
extern "C" __global__ void __launch_bounds__(THREADS)
squares(const __grid_constant__ Job job) {
  Chunk chunk = find_chunk(job, blockIdx.x);
  const Row& row = chunk.row;
  float* alarm = job.flag;
  u64 start = chunk.address + chunk.start, end = chunk.address + chunk.end;
  u64 first = min((start + 15) / 16 * 16, end), last = max(end / 16 * 16, first);
  const uint4* vectors = (const uint4*)first;
  u32 n = (last - first) / 16;
  float quick = row.format == F32    ? vector_squares<F32>(vectors, n)
                : row.format == F16  ? vector_squares<F16>(vectors, n)
                : row.format == BF16 ? vector_squares<BF16>(vectors, n)
                                     : __int_as_float(0x7f800000);
  double sum;
  if (__syncthreads_or(!isfinite(quick))) sum = exact_squares(row, start, end, alarm);
  else sum = quick + exact_squares(row, start, first, alarm) + exact_squares(row, last, end, alarm);
  if (!job.sums) return;

  __shared__ double of_warps[THREADS / 32];
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warps[warp];
    atomicAdd(job.sums + row.position, sum);
  }
}

// Copies each tensor to its spare.
extern "C" __global__ void __launch_bounds__(THREADS) save(const __grid_constant__ Job job) {
  Chunk chunk = find_chunk(job, blockIdx.x);
  const char* source = (const char*)chunk.address + chunk.start;
  char* target = (char*)chunk.row.spare + chunk.start;
  u32 bytes = chunk.end - chunk.start;
  u32 vectors = ((u64)source | (u64)target) % 16 ? 0 : bytes / 16;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < vectors; i += THREADS) ((uint4*)target)[i] = __ldg((const uint4*)source + i);
  for (u32 at = 16 * vectors + threadIdx.x; at < bytes; at += THREADS) target[at] = source[at];
}

// If `flag` is set, overwrites each tensor with its spare. That is rare, so only the way out needs
// to be quick.
extern "C" __global__ void __launch_bounds__(THREADS) restore(const __grid_constant__ Job job) {
  if (*job.flag == 0) return;
  for (u64 number = blockIdx.x; number < job.chunks; number += gridDim.x) {
    Chunk chunk = find_chunk(job, number);
    char* target = (char*)chunk.address;
    const char* source = (const char*)chunk.row.spare;
    for (u64 at = chunk.start + threadIdx.x; at < chunk.end; at += THREADS) {
      target[at] = source ? source[at] : 0;
    }
  }
}
