#include "served/streams.hpp"

#include <array>
#include <span>
#include <unordered_map>

#include "platform/stream_state.hpp"
#include "support/arithmetic.hpp"
#include "support/lazy.hpp"

namespace quarry::detail::served {
namespace {

/// The streams that have made a request. Thread-safe.
class KnownStreams {
 public:
  static KnownStreams& get() {
    static constinit Lazy<KnownStreams> instance;
    return instance.get();
  }

  /// It takes no lock for a stream that has a slot.
  [[nodiscard]] const Stream* find(CUstream handle) {
    for (const Slot& slot : slots_for(handle)) {
      if (slot.handle.load(std::memory_order_acquire) == handle) return slot.stream;
    }
    const std::scoped_lock lock(mutex_);
    const auto found = by_handle_.find(handle);
    return found != by_handle_.end() ? &found->second : nullptr;
  }

  const Stream* add(const Stream& stream) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = by_handle_.try_emplace(stream.get(), stream);
    for (Slot& slot : slots_for(stream.get())) {
      if (!is_new || slot.handle != nullptr) continue;
      slot.stream = &entry->second;
      slot.handle = stream.get();
      break;
    }
    return &entry->second;
  }

  [[nodiscard]] auto take(CUstream handle) noexcept {
    const std::scoped_lock lock(mutex_);
    free_slot_of(handle);
    return by_handle_.extract(handle);
  }

  void remove_all_of(Device device) noexcept {
    const std::scoped_lock lock(mutex_);
    std::erase_if(by_handle_, [&](const auto& item) {
      if (item.second.device() == device) free_slot_of(item.first);
      return item.second.device() == device;
    });
  }

 private:
  /// A stream keeps its slot until it is destroyed, and no thread may be using it then.
  struct Slot {
    std::atomic<CUstream> handle{nullptr};
    const Stream* stream = nullptr;
  };

  static constexpr unsigned slot_bits = 10;
  static constexpr std::size_t slots_per_stream = 4;

  std::span<Slot> slots_for(CUstream handle) noexcept {
    const std::size_t first = hash(reinterpret_cast<std::uintptr_t>(handle)) >> (64 - slot_bits);
    return std::span(slots_).subspan(first, slots_per_stream);
  }

  void free_slot_of(CUstream handle) noexcept {
    for (Slot& slot : slots_for(handle)) {
      if (slot.handle == handle) slot.handle = nullptr;
    }
  }

  Mutex mutex_;
  std::unordered_map<CUstream, Stream> by_handle_;
  std::array<Slot, (1U << slot_bits) + slots_per_stream> slots_;
};

ServedGpu* gpu_of_stream(CUstream handle) {
  CUcontext context = nullptr;
  CUgreenCtx green = nullptr;
  if (driver.cuStreamGetCtx(handle, &context, &green) != CUDA_SUCCESS || green != nullptr) {
    return nullptr;
  }
  return gpu_of(context);
}

}  // namespace

ServedStream find_stream(CUstream handle) {
  if (is_default_stream(handle)) return {current_gpu(), handle};
  if (!Sight::is_complete()) return {gpu_of_stream(handle), handle};
  const Stream* stream = KnownStreams::get().find(handle);
  if (stream == nullptr) {
    const ServedGpu* gpu = gpu_of_stream(handle);
    if (gpu == nullptr) return {nullptr, handle};
    const Stream borrowed = Stream::borrow(gpu->device(), handle);
    StreamAccess::state(borrowed)->mark_as_programs();
    stream = KnownStreams::get().add(borrowed);
  }
  return {&ServedGpu::of(stream->device()), *stream};
}

void forget_stream(CUstream handle) noexcept {
  if (forked) return;
  // Another thread may have a copy for a moment longer.
  if (const auto ending = KnownStreams::get().take(handle))
    StreamAccess::state(ending.mapped())->end();
}

void forget_streams_of(const ServedGpu& gpu) noexcept {
  KnownStreams::get().remove_all_of(gpu.device());
}

}  // namespace quarry::detail::served
