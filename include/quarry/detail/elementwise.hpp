#pragma once

// The loop that all element-wise factories share, for the GPU and the host. It needs nvcc.
//
// An element function has `operator()(index)`. If a run of elements costs less together than apart,
// it also has `pack(first)`, and says so with a member type `MakesPacks`.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>

#include <quarry/detail/checks.hpp>
#include <quarry/detail/region.hpp>
#include <quarry/device.hpp>
#include <quarry/error.hpp>
#include <quarry/stream.hpp>

// Lets a kernel take a parameter's address without copying it. CUDA 12 also has GPUs that cannot.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define QUARRY_GRID_CONSTANT
#else
#define QUARRY_GRID_CONSTANT __grid_constant__
#endif

namespace quarry::detail {

/// What a thread writes with one store. Narrower stores cannot fill the memory bus.
inline constexpr std::size_t pack_bytes = 16;

inline constexpr unsigned elementwise_threads = 256;

/// An H100 can run about 150 instructions for each pack and still fill the memory bus. Two packs
/// share the cost of starting a thread and loading its parameters.
inline constexpr unsigned packs_per_thread = 2;
inline constexpr unsigned packs_per_block = elementwise_threads * packs_per_thread;

struct alignas(pack_bytes) Pack {
  std::uint32_t words[4];
};

template <class T>
inline constexpr bool packable = pack_bytes % sizeof(T) == 0;

/// The number of elements in a pack.
template <class T>
inline constexpr unsigned lanes = packable<T> ? pack_bytes / sizeof(T) : 1;

/// The pack of `value(first)`, `value(first + 1)` and so on.
template <class T, class Lane, class Index = unsigned>
__host__ __device__ Pack pack_of(const Lane& value, Index first = 0) {
  Pack pack{};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (unsigned lane = 0; lane < lanes<T>; ++lane) {
    const T element = static_cast<T>(value(first + lane));
    if constexpr (sizeof(T) < 4) {
      std::conditional_t<sizeof(T) == 1, std::uint8_t, std::uint16_t> bits = 0;
      std::memcpy(&bits, &element, sizeof(T));
      pack.words[lane * sizeof(T) / 4] |= std::uint32_t{bits} << (lane * sizeof(T) % 4 * 8);
    } else {
      std::memcpy(&pack.words[lane * sizeof(T) / 4], &element, sizeof(T));
    }
  }
  return pack;
}

/// A region cut into packs. Packs are aligned in memory, so a row may begin and end inside one.
template <class T>
class Tiling {
 public:
  explicit Tiling(const Region& target) noexcept
      : region_(target.merged()), width_(region_.width / sizeof(T)), rows_(region_.rows()) {
    const std::size_t pitches = rows_ > 1 ? region_.row_pitch | region_.slice_pitch : 0;
    const bool aligned =
        (reinterpret_cast<std::uintptr_t>(region_.data) | pitches) % sizeof(T) == 0;
    whole_end_ = aligned && width_ >= lanes<T> ? width_ - lanes<T> + 1 : 0;
    const std::size_t max_lane = pitches % pack_bytes == 0 ? lane_of(region_.data) : lanes<T> - 1;
    packs_per_row_ = (max_lane + width_ + lanes<T> - 1) / lanes<T>;
    // A warp that starts inside a cache line shares it with another, which slows both down.
    constexpr std::size_t line = 128 / pack_bytes;
    if (rows_ > 1 && packs_per_row_ > 8 * line) packs_per_row_ += -packs_per_row_ % line;
    if (rows_ == 1 && max_lane == 0 && whole_end_ > 0 && packable<T>) {
      full_blocks_ = static_cast<unsigned>(width_ / lanes<T> / packs_per_block);
    }
  }

  [[nodiscard]] __host__ __device__ std::size_t rows() const { return rows_; }
  [[nodiscard]] __host__ __device__ std::size_t packs_per_row() const { return packs_per_row_; }

  /// The leading thread blocks that write only whole packs, and so need no bounds checks. For a new
  /// buffer that is every block but the last.
  [[nodiscard]] __host__ __device__ unsigned full_blocks() const { return full_blocks_; }

  /// Writes a pack of one of the `full_blocks`.
  template <class Element>
  __host__ __device__ void write_full(std::size_t pack, const Element& element) const {
    if constexpr (packable<T>) {
      store(region_.data + pack * pack_bytes, pack_at(pack * lanes<T>, element));
    }
  }

  /// Writes the part of a row that lies in its `pack`th pack, which may be nothing.
  template <class Element>
  __host__ __device__ void write(std::size_t row, std::size_t pack, const Element& element) const {
    std::byte* const start = region_.row(row);
    // Before the row's start this wraps around, and so fails the same test as past its end.
    const std::size_t x = pack * lanes<T> - lane_of(start);
    if constexpr (packable<T>) {
      if (x < whole_end_) return store(start + x * sizeof(T), pack_at(row * width_ + x, element));
    }
    const std::size_t end = x + lanes<T> < width_ ? x + lanes<T> : width_;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (std::size_t at = pack == 0 ? 0 : x; at < end; ++at) {
      ::new (start + at * sizeof(T)) T(static_cast<T>(element(row * width_ + at)));
    }
  }

 private:
  static __host__ __device__ std::size_t lane_of(const std::byte* start) {
    return reinterpret_cast<std::uintptr_t>(start) / sizeof(T) % lanes<T>;
  }

  template <class Element>
  static __host__ __device__ Pack pack_at(std::size_t first, const Element& element) {
    if constexpr (requires { typename Element::MakesPacks; }) {
      return element.pack(first);
    } else {
      return pack_of<T>(element, first);
    }
  }

  static __host__ __device__ void store(std::byte* address, const Pack& pack) {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<uint4*>(address) = {pack.words[0], pack.words[1], pack.words[2],
                                          pack.words[3]};
#else
    std::memcpy(address, &pack, sizeof pack);
#endif
  }

  Region region_;
  std::size_t width_;
  std::size_t rows_;
  std::size_t whole_end_ = 0;  // A pack that starts below this x lies wholly in its row.
  std::size_t packs_per_row_ = 0;
  unsigned full_blocks_ = 0;
};

template <class T, class Element>
__global__ void __launch_bounds__(elementwise_threads)
    elementwise_kernel(const QUARRY_GRID_CONSTANT Tiling<T> tiling,
                       const QUARRY_GRID_CONSTANT Element element) {
  const std::size_t first = std::size_t{blockIdx.x} * packs_per_block + threadIdx.x;
  if (blockIdx.x < tiling.full_blocks()) {
#pragma unroll
    for (unsigned i = 0; i < packs_per_thread; ++i) {
      tiling.write_full(first + i * elementwise_threads, element);
    }
    return;
  }
#pragma unroll 1
  for (unsigned i = 0; i < packs_per_thread; ++i) {
    const std::size_t pack = first + i * elementwise_threads;
    const std::size_t row = tiling.rows() == 1 ? 0 : pack / tiling.packs_per_row();
    if (row < tiling.rows()) tiling.write(row, pack - row * tiling.packs_per_row(), element);
  }
}

/// Queues `kernel`. Unlike `<<<>>>` it leaves the caller's pending CUDA error alone.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), std::size_t blocks, unsigned threads,
            const Stream& stream, std::type_identity_t<Parameters>... arguments) {
  constexpr std::size_t most_blocks = 0x7fff'ffff;
  if (blocks > most_blocks) throw InvalidArgument("too many elements for one kernel");
  check_takes_work(stream);
  void* addresses[] = {&arguments...};
  const DeviceGuard guard(stream.device());
  check_cuda(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<unsigned>(blocks),
                              threads, addresses, 0, stream.get()),
             "launching a kernel");
}

/// Sets each `T` of `target` to `element(index)`, counting along the rows, in `stream`'s order.
template <class T, class Element>
void write_elements(const Region& target, const Element& element, const Stream& stream) {
  if (target.bytes() == 0) return;
  const Tiling<T> tiling(target);
  if (!stream.device().is_host()) {
    const std::size_t blocks = (tiling.rows() * tiling.packs_per_row() - 1) / packs_per_block + 1;
    launch(elementwise_kernel<T, Element>, blocks, elementwise_threads, stream, tiling, element);
    return;
  }
  const std::size_t full_packs = std::size_t{tiling.full_blocks()} * packs_per_block;
  for (std::size_t pack = 0; pack < full_packs; ++pack) tiling.write_full(pack, element);
  for (std::size_t row = 0; row < tiling.rows(); ++row) {
    for (std::size_t pack = full_packs; pack < tiling.packs_per_row(); ++pack) {
      tiling.write(row, pack, element);
    }
  }
}

}  // namespace quarry::detail
