#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <quarry/detail/raw_record.hpp>

namespace quarry::detail {

/// The binding of `device`'s standard context, for C, PyTorch, CuPy or Numba to allocate from.
/// Its allocator is open to the other GPUs that they use.
[[nodiscard]] QUARRY_API std::shared_ptr<const Binding> framework_binding(Device device);

enum class Framework : std::uint8_t { pytorch, cupy };

/// Whether a framework may destroy a stream before it frees the blocks that were allocated on it.
enum class StreamLifetime : bool { unknown, outlives_its_blocks };

/// A framework's stream, to allocate and free its blocks on. They keep the rule of its own pool: a
/// freed block is reused by this framework on this stream at once, behind any `use_on`. Any other
/// request, and an unmap, gets it only behind all the work that the device had at the free.
[[nodiscard]] QUARRY_API Stream framework_stream(Framework framework, Device device,
                                                 cudaStream_t handle, StreamLifetime lifetime);

/// Call it just before such a stream is destroyed, when all its blocks are freed. Once its work has
/// finished, they go to the next stream that gets its handle, as in the framework's own pool.
QUARRY_API void end_framework_stream(Framework framework, Device device,
                                     cudaStream_t handle) noexcept;

/// The allocators that have served a framework and still exist, swapped out or not.
[[nodiscard]] QUARRY_API std::vector<std::shared_ptr<Allocator>> framework_allocators();

/// Trims those allocators.
QUARRY_API void empty_framework_caches();

/// Trims those of one GPU.
QUARRY_API void make_room_for_foreign_allocator(Device device);

/// An allocator's statistics without the memory of `cudaMalloc` calls, such as cuBLAS's own. No
/// framework counts that natively. What is asleep or on the host still counts as reserved.
[[nodiscard]] QUARRY_API Stats framework_stats(Allocator& allocator);

/// What an allocator has asked of its device so far.
struct ReservationCounts {
  std::uint64_t bytes = 0;  ///< All that it has ever reserved.
  std::uint64_t growths = 0;
  std::uint64_t releases = 0;
  std::uint64_t retries = 0;  ///< How often it emptied the caches for a request.
};
[[nodiscard]] QUARRY_API ReservationCounts reservation_counts(Allocator& allocator) noexcept;

// A framework may have an allocator of its own beside Quarry's. These tie the two together, so that
// one limit and one set of statistics cover both.

/// Until the end of the scope, this thread's `cudaMalloc` calls are the foreign allocator's. Under
/// `quarry run` they get segments of the pool, which can sleep, or else go to the driver. Neither
/// counts as live.
class QUARRY_API ForeignCalls {
 public:
  /// What those calls may get.
  enum class Memory : std::uint8_t {
    drivers,    ///< No segment, as when a library is to register all of it.
    on_device,  ///< A segment.
    spilled,    ///< One on the host too, since the caches have just been emptied.
  };

  explicit ForeignCalls(Memory memory = Memory::on_device) noexcept;
  ~ForeignCalls();

  ForeignCalls(const ForeignCalls&) = delete;
  ForeignCalls& operator=(const ForeignCalls&) = delete;

 private:
  bool were_passed_on_;
  Memory outer_;
};

/// The segment that `pointer` lies in, if any.
[[nodiscard]] QUARRY_API std::optional<RawRecord> segment_around(const void* pointer);

/// Throws if the foreign allocator's new block lies in a segment that is asleep, and waits if a
/// queued wake is still writing that.
QUARRY_API void check_foreign_block(const void* pointer);

/// Sets the bytes that the foreign allocator holds, in segments or not.
QUARRY_API void set_foreign_bytes(Allocator& allocator, std::size_t bytes) noexcept;

/// Has Quarry call `trim` when `device` runs short.
QUARRY_API void set_foreign_trim(Device device, void (*trim)(int ordinal)) noexcept;

}  // namespace quarry::detail
