#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <map>
#include <utility>

#include <quarry/detail/frameworks.hpp>
#include <quarry/detail/tensors.hpp>
#include <quarry/error.hpp>

#include "accounting/label.hpp"
#include "buffers/raw.hpp"
#include "interop/libtorch.hpp"
#include "platform/sharing_hooks.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "requests/out_of_memory_message.hpp"
#include "support/arithmetic.hpp"
#include "support/format.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

struct TorchState {
  std::map<std::pair<int, cudaStream_t>, Stream> own_streams;  ///< By device and handle.
};

namespace {

constexpr std::size_t no_fraction = std::numeric_limits<std::size_t>::max();

struct alignas(thread_spacing) TensorTotals {
  /// Counted before a request and after a free, so that it never lacks a live tensor.
  std::atomic<std::size_t> bytes{0};
  std::atomic<std::size_t> allowed_bytes{no_fraction};
  std::atomic<double> fraction{1};
};

constinit std::array<TensorTotals, max_gpus> tensor_totals;

TensorTotals& totals_of(Device device) noexcept { return tensor_totals[device.ordinal()]; }

/// Saves a thread the registry's lock for as long as it stays on one stream.
[[gnu::tls_model("initial-exec")]] thread_local const Stream* last_torch_stream = nullptr;

/// The live bytes of CuPy, C++ and the rest. `asked` are counted as tensors', but not yet live.
std::size_t live_beside_tensors(Allocator& allocator, std::size_t asked) {
  const std::atomic<std::size_t>& tensors = totals_of(allocator.device()).bytes;
  // Other threads may make or drop tensors meanwhile, which must not pass for other code's.
  const std::size_t before = tensors;
  AllocatorCore& core = AllocatorCore::of(allocator);
  const std::size_t live = core.live.stats().live_bytes;
  const std::size_t separate = core.strategy.driver_blocks().live_bytes();
  return excess_of(live, separate + std::max(before, tensors.load()) - asked);
}

/// Counts a tensor, and gets its block from `ask`. Null if tensors would have more than `allowed`.
template <class Ask>
[[gnu::always_inline]] inline void* count_and_ask(const RawRecord& record, std::size_t allowed,
                                                  const Ask& ask) {
  std::atomic<std::size_t>& tensors = totals_of(record.device()).bytes;
  const std::size_t bytes = record.bytes;
  std::size_t before = tensors.load(std::memory_order_relaxed);
  do {
    if (bytes > excess_of(allowed, before)) return nullptr;
  } while (!tensors.compare_exchange_weak(before, before + bytes));
  Rollback uncount([&] { tensors -= bytes; });
  void* const pointer = ask();
  uncount.commit();
  return pointer;
}

/// Makes the fraction the allocator's limit for this thread alone, until the result is destroyed.
/// So the pool makes streams share their memory as under any limit, and refuses no other code.
[[nodiscard]] auto limit_to(std::size_t bytes, Allocator& allocator) noexcept {
  return set_for_scope(request_limit, RequestLimit{&AllocatorCore::of(allocator).reserved, bytes});
}

void* allocate_within(std::size_t allowed, RawRecord& record) {
  Allocator& allocator = *record.binding->allocator;
  const std::size_t of_others = live_beside_tensors(allocator, record.bytes);
  try {
    const auto limit = limit_to(allowed + of_others, allocator);
    return add_raw_block(record, texture_alignment);
  } catch (const OutOfMemory&) {
    if (of_others == 0) throw;
  }
  // Other code's blocks may keep more memory reserved than their own size.
  return add_raw_block(record, texture_alignment);
}

/// As in PyTorch, what was reserved before a fraction was lowered still serves. Nothing is added.
void* allocate_from_cache(std::size_t allowed, RawRecord& record) {
  Allocator& allocator = *record.binding->allocator;
  const std::size_t reserved = framework_stats(allocator).reserved_bytes;
  const std::size_t of_others = std::min(reserved, live_beside_tensors(allocator, 0));
  const auto limit = limit_to(allowed, allocator);
  const auto ask = [&] { return add_raw_block(record, texture_alignment); };
  if (void* pointer = count_and_ask(record, reserved - of_others, ask)) return pointer;
  AllocatorCore::of(allocator).requests.trace_refusal(record.bytes, *record.stream,
                                                      current_label());
  throw OutOfMemory(record.bytes, out_of_memory_message(allocator, record.bytes, ""));
}

/// PyTorch has no larger unit than GiB.
std::string format_as_pytorch(std::size_t bytes) {
  constexpr std::size_t gib = 1024 * mib;
  if (bytes <= 1024) return fmt::format("{} bytes", bytes);
  return bytes <= gib ? format_size(bytes)
                      : fmt::format("{:.2f} GiB", static_cast<double>(bytes) / gib);
}

/// Programs find the error, and its figures, by these words.
std::string refusal_as_pytorch(const RawRecord& record) {
  const TensorTotals& totals = totals_of(record.device());
  const MemoryInfo memory = record.device().memory();
  const Stats stats = framework_stats(*record.binding->allocator);
  const std::size_t allowed = totals.allowed_bytes;
  return fmt::format(
      "CUDA out of memory. Tried to allocate {}. GPU {} has a total capacity of {} of which {} is "
      "free. {}Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch "
      "but unallocated.",
      // PyTorch names what it asked the device for, and so never less than a page.
      format_as_pytorch(std::max(record.bytes, 2 * mib)), record.device().ordinal(),
      format_as_pytorch(memory.total_bytes), format_as_pytorch(memory.free_bytes),
      allowed != no_fraction ? format_as_pytorch(allowed) + " allowed; " : "",
      format_as_pytorch(totals.bytes),
      format_as_pytorch(excess_of(stats.reserved_bytes, stats.live_bytes)));
}

}  // namespace

const Stream& add_torch_stream(Device device, cudaStream_t handle) {
  const Stream stream =
      framework_stream(Framework::pytorch, device, handle, StreamLifetime::outlives_its_blocks);
  const LockedRegistry registry;
  auto& streams = get_or_make(registry->torch).own_streams;
  return streams.try_emplace({device.ordinal(), stream.get()}, stream).first->second;
}

const Stream* find_torch_stream(Device device, cudaStream_t handle) {
  if (handle == nullptr) handle = cudaStreamLegacy;
  const Stream*& last = last_torch_stream;
  if (last != nullptr && last->get() == handle && last->device() == device) return last;
  const LockedRegistry registry;
  const auto& streams = get_or_make(registry->torch).own_streams;
  const auto known = streams.find({device.ordinal(), handle});
  return known != streams.end() ? last = &known->second : nullptr;
}

void* allocate_tensor(RawRecord& record, const void* caller) try {
  // PyTorch needs its own state whichever region sleeps.
  std::optional<ZoneScope> in_no_region;
  if (current_zone().region != no_region &&
      libtorch::asks_for_own_state(record.tensor_bytes, caller)) [[unlikely]] {
    in_no_region.emplace(Zone());
  }
  const std::size_t allowed = totals_of(record.device()).allowed_bytes;
  const auto ask = [&] {
    return allowed == no_fraction ? add_raw_block(record, texture_alignment)
                                  : allocate_within(allowed, record);
  };
  // A limit alone would miss the tensors of allocators that were swapped out.
  void* pointer = count_and_ask(record, allowed, ask);
  if (pointer == nullptr && collect_sent_tensors()) pointer = count_and_ask(record, allowed, ask);
  if (pointer == nullptr) {
    // Tensors that are asleep or offloaded take none of the fraction.
    const AwayBytes& away = AllocatorCore::of(*record.binding->allocator).reserved.away;
    pointer = count_and_ask(record, allowed + away.asleep + away.offloaded, ask);
  }
  return pointer != nullptr ? pointer : allocate_from_cache(allowed, record);
} catch (const OutOfMemory& error) {
  throw OutOfMemory(record.bytes, refusal_as_pytorch(record) + " Quarry is " + error.what());
}

void* allocate_tensor(RawRecord& record, const void* caller, const LabelText& label) {
  if (given_label() != nullptr) return allocate_tensor(record, caller);
  LabelNode node{.text = label, .hides_task_label = true};
  const auto labelled = set_for_scope(innermost_label, &node);
  return allocate_tensor(record, caller);
}

std::optional<RawRecord> take_tensor(const void* pointer) noexcept {
  return take_raw_record(pointer, RawKind::tensor);
}

void free_tensor(const RawRecord& record) noexcept {
  record.requests->deallocate(record.pointer, record.bytes, *record.stream);
  totals_of(record.device()).bytes -= record.bytes;
}

std::optional<RawRecord> find_tensor(const void* pointer) noexcept {
  return find_raw_record(pointer, RawKind::tensor);
}

std::vector<RawRecord> all_tensors(Device device) {
  std::vector<RawRecord> tensors = copy_raw_records(
      [&](const RawRecord& each) { return each.tensor_bytes != 0 && each.device() == device; });
  std::ranges::sort(tensors, {}, &RawRecord::pointer);
  return tensors;
}

void use_tensor_on(const RawRecord& record, Device device, cudaStream_t handle, const Stream* own) {
  const StreamRef user(handle);
  if (record.stream && record.stream->get() == user.get() && record.device() == device) return;
  record.requests->use_on(record.pointer, own != nullptr ? *own : Stream::borrow(device, user));
}

void set_tensor_fraction(Device device, double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw InvalidArgument(fmt::format("the fraction {} is not between 0 and 1", fraction));
  }
  const auto total = static_cast<double>(device.memory().total_bytes);
  TensorTotals& totals = totals_of(device);
  totals.allowed_bytes = fraction < 1 ? static_cast<std::size_t>(fraction * total) : no_fraction;
  totals.fraction = fraction;
}

double tensor_fraction(Device device) noexcept { return totals_of(device).fraction; }

std::optional<std::size_t> room_for_tensors(Allocator& allocator) {
  const ReservedCounter& reserved = AllocatorCore::of(allocator).reserved;
  const std::size_t allowed = totals_of(allocator.device()).allowed_bytes;
  if (allowed == no_fraction)
    return reserved.limit() ? std::optional(reserved.room()) : std::nullopt;
  const auto limit = limit_to(allowed + live_beside_tensors(allocator, 0), allocator);
  return reserved.room();
}

void set_sent_tensor_collector(bool (*collect)()) noexcept { sent_tensor_collector = collect; }

void count_native_tensors(Allocator& allocator, std::int64_t allocations, std::int64_t frees,
                          std::int64_t bytes) noexcept {
  if (allocations == 0 && frees == 0 && bytes == 0) return;
  std::atomic<std::size_t>& tensors = totals_of(allocator.device()).bytes;
  if (bytes > 0) tensors += bytes;
  AllocatorCore::of(allocator).live.change(
      {.bytes = bytes, .allocations = allocations, .frees = frees});
  if (bytes < 0) tensors -= -bytes;
}

void move_native_tensors(Allocator& from, Allocator& to, std::int64_t blocks,
                         std::int64_t bytes) noexcept {
  AllocatorCore::of(from).live.change({.bytes = -bytes, .frees = blocks});
  AllocatorCore::of(to).live.change({.bytes = bytes, .allocations = blocks});
}

LabelText label_of_next_block() { return current_label(); }

}  // namespace quarry::detail
