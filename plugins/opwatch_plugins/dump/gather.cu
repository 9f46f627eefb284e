// Packs chosen rows of a strided tensor into a dense buffer. `gather.py` has the reference.

typedef long long i64;
typedef unsigned long long u64;

// Sizes and strides count units: the widest word that the tensor's alignment allows.
struct Layout {
  i64 row_stride, dims;
  struct { i64 size, stride; } dim[8];  // the axes of one row, innermost first
};

struct alignas(16) Wide { u64 low, high; };

template <class Unit>
__device__ void pack(const void* source, const i64* rows, void* packed, i64 units,
                     const Layout& layout) {
  const i64 threads = (i64)gridDim.x * blockDim.x;
  for (i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x; at < units; at += threads) {
    u64 index = at;
    i64 offset = 0;
    for (int d = 0; d < layout.dims; ++d) {
      const u64 size = layout.dim[d].size, outer = index / size;
      offset += (index - outer * size) * layout.dim[d].stride;
      index = outer;
    }
    offset += (rows ? rows[index] : index) * layout.row_stride;
    ((Unit*)packed)[at] = ((const Unit*)source)[offset];
  }
}

// Without `rows`, every row is taken.
extern "C" __global__ void gather_rows(const void* source, const i64* rows, void* packed, i64 units,
                                       i64 unit_bytes, const __grid_constant__ Layout layout) {
  switch (unit_bytes) {
    case 16: return pack<Wide>(source, rows, packed, units, layout);
    case 8: return pack<u64>(source, rows, packed, units, layout);
    case 4: return pack<unsigned>(source, rows, packed, units, layout);
    case 2: return pack<unsigned short>(source, rows, packed, units, layout);
    default: return pack<unsigned char>(source, rows, packed, units, layout);
  }
}
