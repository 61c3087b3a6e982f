#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <quarry/detail/binding.hpp>

namespace quarry::detail {

class RequestPath;

/// Which call has made a block. All but the first are a program's own, through libquarry-preload.
enum class RawOrigin : std::uint8_t {
  quarry,
  driver_block,    ///< `cudaMalloc`, on the pool.
  plain,           ///< `cudaMalloc`, on another strategy, or one that has spilled.
  stream_ordered,  ///< `cudaMallocAsync`.
  segment,         ///< A `cudaMalloc` of PyTorch's own allocator, on the pool.
};

/// What the process's index holds for a block that is freed by its pointer alone.
struct RawRecord {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::shared_ptr<const Binding> binding{};
  RequestPath* requests = nullptr;    ///< Those of the binding's allocator.
  std::optional<StreamRef> stream{};  ///< Empty if the block is for every stream.
  std::shared_ptr<const void>
      keeps_stream{};                   ///< Keeps it open or, if it is a program's, its state.
  std::size_t tensor_bytes = 0;         ///< What PyTorch asked for; 0 if it is not PyTorch's block.
  std::shared_ptr<void> stack_trace{};  ///< For PyTorch's memory history.
  std::uint64_t bare_key = 0;           ///< As in `AllocatingStream`, for a stream-ordered block.

  RawOrigin origin = RawOrigin::quarry;
  bool syncs_memops = false;  ///< The pointer attribute, where the driver cannot keep it.
  bool is_named = false;      ///< Whether it has a buffer ID or IPC handle that ends with it.
  /// Whether it stands in for a block of `cudaMallocAsync`, which a reset does not free.
  bool outlasts_reset = false;

  /// Whether the hooks make it pass for `cudaMalloc`'s, although a pool serves it.
  [[nodiscard]] bool passes_for_plain() const noexcept {
    return origin == RawOrigin::quarry || origin == RawOrigin::segment;
  }

  [[nodiscard]] Device device() const noexcept { return binding->stream.device(); }
};

}  // namespace quarry::detail
