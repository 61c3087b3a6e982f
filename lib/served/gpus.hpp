#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <shared_mutex>

#include <quarry/detail/binding.hpp>
#include <quarry/detail/frameworks.hpp>

#include "platform/epoch.hpp"
#include "served/surplus.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail::served {

/// A GPU whose primary context gets its memory from Quarry.
struct ServedGpu {
  [[nodiscard]] static ServedGpu& of(Device device) noexcept;
  [[nodiscard]] Device device() const noexcept;

  /// That of its standard context.
  [[nodiscard]] std::shared_ptr<const Binding> binding() const;

  /// Opens a strategy's memory to those of `peers` that it is not open to yet.
  void open_to_peers(Allocator& allocator) const;

  /// Lets another GPU reach the memory of its allocators.
  void add_peer(Device peer);

  /// A bit for each of those GPUs.
  std::atomic<std::uint64_t> peers{0};

  /// Whether a thread gives its idle memory back.
  std::atomic<bool> is_watched{false};

  /// CUDA's default memory pool, whose place Quarry takes. Null until it has been looked up.
  std::atomic<CUmemoryPool> default_pool{nullptr};

  /// Whether the program counts on that pool's own rules of reuse. Empty until they have been read.
  std::atomic<std::optional<bool>> needs_drivers_pool{};

  /// A call that may end the context holds it. Threads that the program has on other GPUs share it
  /// while they work on this one.
  alignas(thread_spacing) std::shared_mutex ending;

  alignas(thread_spacing) Surplus surplus;
};

/// What this thread's `ForeignCalls` may get. Quarry's own calls get the driver's memory too.
[[gnu::tls_model("initial-exec")]] inline thread_local auto foreign_memory =
    ForeignCalls::Memory::drivers;

/// Whether the hooks are in place and Quarry can call the driver. It is false until the program has
/// a context, since asking must not start CUDA.
[[nodiscard]] bool can_serve();

/// Null unless `context` is the primary one of a GPU that Quarry serves.
[[nodiscard]] ServedGpu* gpu_of(CUcontext context);

/// That of this thread's current context. Also null where no CUDA call works, and inside Quarry.
[[nodiscard]] ServedGpu* current_gpu();

/// What the driver answers now to a call that must not overlap a capture, such as `cuMemAlloc`.
/// Like that call, it ruins the capture if the answer is an error.
[[nodiscard]] CUresult status_beside_captures(Allocator& allocator);

}  // namespace quarry::detail::served
