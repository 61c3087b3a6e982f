// PyTorch's whole allocator interface on Quarry. It changes between releases, so
// _torch_extension.py compiles this file for each PyTorch that it meets.
//
// Ordinary tensors come from Quarry. Those of private pools (graphs and MemPool) and of external
// streams come from PyTorch's own allocator, under the same limit and in the same statistics.

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include <array>
#include <cstring>
#include <span>
#include <string_view>

#include <quarry/detail/frameworks.hpp>
#include <quarry/error.hpp>
#include <quarry/sharing.hpp>

#include "blocks.hpp"
#include "device_state.hpp"
#include "forwarding_allocator.hpp"
#include "history.hpp"
#include "native_deleters.hpp"

namespace quarry::torch {
namespace {

/// Starts the handles of shared tensors. _torch.py looks for it too.
constexpr std::string_view handle_prefix = "quarry:";

void free_block(void* pointer);
void trim_native(int device);

/// Frees the tensors that were sent to other processes, once those are done with them. Returns
/// whether there were any.
bool free_sent_tensors() {
  bool has_freed = false;
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    has_freed = c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute() || has_freed;
  }
  return has_freed;
}

/// Whether one of the environment variables of torch.distributed is on.
bool is_set(const char* variable) {
  const std::string value = c10::utils::get_env(variable).value_or("");
  return !value.empty() && std::strchr("1yYtT", value[0]) != nullptr;
}

class TorchAllocator final : public ForwardingAllocator {
 public:
  using CUDAAllocator::recordStream;
  using ForwardingAllocator::ForwardingAllocator;

  std::string name() override { return "quarry"; }

  // Requests

  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* pointer = allocate_on(bytes, stream);
    return {pointer, pointer, free_block, stream.device()};
  }

  void* raw_alloc(std::size_t bytes) override {
    return allocate_on(bytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t handle) override {
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
    if (handle == current.stream()) return allocate_on(bytes, current);
    return allocate_on(bytes, handle == nullptr ? c10::cuda::getDefaultCUDAStream()
                                                : c10::cuda::getStreamFromExternal(
                                                      handle, current.device_index()));
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void raw_delete(void* pointer) override {
    if (pointer == nullptr) return;
    const std::optional<Block> block = blocks_.remove(pointer);
    if (!block) {
      native_deleters_.remove(pointer, native.raw_deleter())(pointer);
      return merge_native_everywhere();
    }
    DeviceState& state = devices_.at(block->device());
    {
      const std::scoped_lock lock(state.mutex);
      state.statistics.remove(block->size, block->requested);
    }
    if (history_.is_wanted()) {
      const StackTrace stack = history_.stack_trace(RecordContext::ALL);
      for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
        history_.record(
            entry(action, pointer, *block, stack != nullptr ? stack : block->stack_trace));
      }
    }
    block->binding->allocator->deallocate(pointer, block->size, *block->stream);
    tell_profiler(pointer, -static_cast<std::int64_t>(block->size), *block);
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (data.get() == nullptr || data.get_deleter() != free_block) return;
    const std::optional<Block> block = blocks_.find(data.get());
    if (!block) {
      // PyTorch's own allocator looks only at memory that has its deleter.
      const std::unique_ptr<c10::DataPtr, void (*)(c10::DataPtr*)> disguised(
          new c10::DataPtr(data.get(), data.get(),
                           native_deleters_.find(data.get(), native.raw_deleter()), data.device()),
          [](c10::DataPtr* each) {
            each->release_context();
            delete each;
          });
      return native.recordStream(*disguised, stream);
    }
    DeviceState& state = devices_.at(stream.device_index());
    std::unique_lock lock(state.mutex);
    const Stream* own = state.own_stream(stream);
    lock.unlock();
    if (own == block->stream) return;
    block->binding->allocator->use_on(
        data.get(), own != nullptr ? *own : Stream::borrow(stream.device_index(), stream.stream()));
  }

  void* getBaseAllocation(void* pointer, std::size_t* size) override {
    const std::optional<Block> block = blocks_.find(pointer);
    if (!block) return native.getBaseAllocation(pointer, size);
    if (size != nullptr) *size = block->size;
    return pointer;
  }

  // Private pools

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    native.beginAllocateToPool(device, pool, filter);
    const std::scoped_lock lock(devices_.at(device).mutex);
    devices_[device].routes.emplace_back(pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    {
      const std::scoped_lock lock(devices_.at(device).mutex);
      auto& routes = devices_[device].routes;
      const auto found = std::ranges::find(routes, pool, &DeviceState::Route::first);
      if (found != routes.end()) routes.erase(found);
    }
    native.endAllocateToPool(device, pool);
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    native.setUseOnOOM(device, pool, lends);
    if (lends) devices_.at(device).lends_pools = true;
  }

  cca::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<cca::AllocatorState> saved) override {
    cca::CheckpointDelta delta = native.setCheckpointPoolState(device, std::move(saved));
    for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
    merge_native_everywhere();
    return delta;
  }

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) override {
    const DeviceIndex device = c10::cuda::current_device();
    const auto allocator = allocator_of(device);
    {
      const std::scoped_lock lock(devices_.at(device).mutex);
      begin_request(device, allocator);
    }
    devices_[device].uses_native = true;
    limit_native(device, *allocator);
    c10::DataPtr data = native.allocateWithAddress(bytes, address);
    adopt(data);
    merge_native_everywhere();
    return data;
  }
#endif

  // Limits, caches and statistics

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "the fraction ", fraction,
                " is not between 0 and 1");
    allocator_of(device)->set_limit(bytes_in(fraction, device));
    const std::scoped_lock lock(devices_.at(device).mutex);
    devices_[device].fraction = fraction;
  }

  double getMemoryFraction(DeviceIndex device) override {
    const std::optional<std::size_t> limit = allocator_of(device)->limit();
    const std::scoped_lock lock(devices_.at(device).mutex);
    if (limit == bytes_in(devices_[device].fraction, device)) return devices_[device].fraction;
    return limit ? std::min(1.0,
                            static_cast<double>(*limit) / static_cast<double>(bytes_in(1, device)))
                 : 1;
  }

  void emptyCache(MempoolId_t pool) override {
    native.emptyCache(pool);
    merge_native_everywhere();
    if (pool == MempoolId_t{0, 0}) detail::empty_framework_caches();
  }

  /// Gives up what PyTorch's own allocator has cached, unless that could disturb a capture.
  void empty_native_cache(DeviceIndex device) {
    DeviceState& state = devices_.at(device);
    if (const std::scoped_lock lock(state.mutex); !state.uses_native || !state.routes.empty())
      return;
    native.emptyCache({0, 0});
    merge_native_everywhere();
  }

  /// The largest block that could be had, which cuDNN may then ask for.
  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    const auto allocator = allocator_of(device);
    const Stats stats = allocator->stats();
    const std::size_t cached =
        stats.reserved_bytes - std::min(stats.reserved_bytes, stats.live_bytes);
    *largest =
        cached + std::min(getMemoryInfo(device).first, detail::reservation_counts(*allocator).room);
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return with_statistics(device, [](Statistics&, const DeviceStats&) {});
  }

  void resetPeakStats(DeviceIndex device) override {
    native.resetPeakStats(device);
    with_statistics(device,
                    [](Statistics& statistics, const DeviceStats&) { statistics.reset_peaks(); });
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    with_statistics(device, [](Statistics& statistics, const DeviceStats& of_native) {
      statistics.reset_accumulated(of_native);
    });
  }

  // History

  void recordHistory(bool on, cca::CreateContextFn gather, std::size_t most_entries,
                     RecordContext when, bool clears,
                     const std::vector<std::string>& skipped) override {
    native.recordHistory(on, gather, most_entries, when, clears, skipped);
    history_.configure(on, gather, most_entries, when, clears, skipped);
  }

  void pushCompileContext(std::string& context) override {
    native.pushCompileContext(context);
    History::compile_contexts().push_back(context);
  }

  void popCompileContext() override {
    native.popCompileContext();
    if (!History::compile_contexts().empty()) History::compile_contexts().pop_back();
  }

  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker(tracker);
    history_.add_tracker(std::move(tracker));
    // NCCL then registers each segment until it is told of its end, and Quarry has no segments.
    nccl_registers_segments_ = is_set("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
                               is_set("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
  }

  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    const std::scoped_lock lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

#ifdef HAS_getContextForPointer
  StackTrace getContextForPointer(const void* pointer) override {
    const std::optional<Block> block = blocks_.find(pointer);
    return block ? block->stack_trace : native.getContextForPointer(pointer);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* pointer, const std::string& text) override {
    const std::optional<Block> block = blocks_.find(pointer);
    if (!block) return native.annotateMemory(pointer, text);
    TraceEntry annotation =
        entry(TraceEntry::ANNOTATE, pointer, *block, history_.stack_trace(RecordContext::ALLOC));
    annotation.user_metadata_ = text;
    history_.record(std::move(annotation));
  }
#endif

  /// Each of Quarry's blocks is a segment. What it has cached is one more, at address 0.
  cca::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    cca::SnapshotInfo result = native.snapshot(pool, with_traces);
    if (pool != MempoolId_t{0, 0} || nccl_registers_segments_) return result;
    if (with_traces) history_.merge_into(result.device_traces);
    blocks_.for_each([&](const void* pointer, const Block& block) {
      cca::SegmentInfo& segment = add_segment(result, block.device(), block.size);
      segment.address = reinterpret_cast<std::size_t>(pointer);
      segment.stream = block.handle();
      segment.allocated_size = segment.active_size = block.size;
      segment.requested_size = segment.blocks[0].requested_size = block.requested;
      segment.blocks[0].allocated = segment.blocks[0].active = true;
      segment.blocks[0].context_when_allocated = block.stack_trace;
    });
    add_cached_segments(result);
    std::ranges::sort(result.segments, {}, &cca::SegmentInfo::address);
    return result;
  }

  // Other processes and other GPUs

  cca::ShareableHandle shareIpcHandle(void* pointer) override {
    const std::optional<Block> block = blocks_.find(pointer);
    if (!block) return native.shareIpcHandle(pointer);
    has_shared_ = true;
    const SharedHandle handle =
        detail::send_tensor(*block->binding->allocator, pointer, block->size);
    return {0, std::string(handle_prefix)
                   .append(reinterpret_cast<const char*>(handle.data()), handle.size())};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!handle.starts_with(handle_prefix) ||
        handle.size() != handle_prefix.size() + sizeof(SharedHandle)) {
      return native.getIpcDevPtr(std::move(handle));
    }
    return detail::receive_tensor(c10::cuda::current_device(),
                                  std::as_bytes(std::span(handle)).subspan(handle_prefix.size()));
  }

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native.enablePeerAccess(user, owner);
    allocator_of(owner)->enable_peer_access(user);
    std::ignore = allocator_of(user);  // Any later allocator of `owner` is then opened to it too.
  }

  // Between GPUs with no peer link, only a copy that names both can reach virtual memory.
  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          std::size_t bytes, cudaStream_t stream, bool are_peers) override {
    if (are_peers || target_device == source_device) {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, bytes, stream);
  }

 private:
  static std::shared_ptr<quarry::Allocator> allocator_of(DeviceIndex device) {
    return detail::framework_binding(device)->allocator;
  }

  std::size_t bytes_in(double fraction, DeviceIndex device) {
    std::atomic<std::size_t>& total = devices_.at(device).total_bytes;
    if (total == 0) total = Device(device).memory().total_bytes;
    return static_cast<std::size_t>(fraction * static_cast<double>(total));
  }

  /// Inductor recognises a storage by its deleter, so there must be only one.
  void adopt(c10::DataPtr& data) {
    native_deleters_.add(data.get(), data.get_deleter());
    std::ignore = data.compare_exchange_deleter(data.get_deleter(), free_block);
  }

  void* allocate_on(std::size_t bytes, c10::cuda::CUDAStream stream) {
    if (bytes == 0) return nullptr;
    constexpr std::size_t alignment = detail::texture_alignment;
    const DeviceIndex device = stream.device_index();
    DeviceState& state = devices_.at(device);
    Block block{.size = std::max(bytes, (bytes + alignment - 1) / alignment * alignment),
                .requested = bytes,
                .binding = detail::framework_binding(device)};
    {
      const std::scoped_lock lock(state.mutex);
      begin_request(device, block.binding->allocator);
      if (!state.is_routed(stream.stream()) && native.isEnabled() && !nccl_registers_segments_)
        block.stream = state.own_stream(stream);
    }
    if (block.stream == nullptr) return allocate_natively(bytes, stream, *block.binding->allocator);

    void* pointer = nullptr;
    try {
      pointer = allocate_from_quarry(block);
    } catch (const OutOfMemory& error) {
      if (state.lends_pools) return allocate_natively(bytes, stream, *block.binding->allocator);
      report_refusal(bytes, stream);
      // Libraries that search for the largest batch know the error by its first words.
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Quarry is ", error.what());
    }
    {
      const std::scoped_lock lock(state.mutex);
      state.statistics.add(block.size, block.requested);
    }
    if (history_.is_wanted()) {
      block.stack_trace = history_.stack_trace(RecordContext::STATE);
      history_.record(entry(TraceEntry::ALLOC, pointer, block, block.stack_trace));
    }
    tell_profiler(pointer, static_cast<std::int64_t>(block.size), block);
    blocks_.add(pointer, std::move(block));
    return pointer;
  }

  /// Call it before either allocator is asked for memory, with the device's state locked.
  void begin_request(DeviceIndex device, const std::shared_ptr<quarry::Allocator>& allocator) {
    if (!std::exchange(devices_[device].is_started, true)) start(device, *allocator);
    devices_[device].statistics.follow(allocator);
  }

  /// Takes over a fraction from PYTORCH_CUDA_ALLOC_CONF.
  void start(DeviceIndex device, quarry::Allocator& allocator) {
    detail::set_foreign_trim(device, trim_native);
    const double fraction = devices_[device].native_fraction = native.getMemoryFraction(device);
    if (fraction < 1 && !allocator.limit()) {
      allocator.set_limit(bytes_in(devices_[device].fraction = fraction, device));
    }
  }

  void* allocate_from_quarry(const Block& block) {
    quarry::Allocator& allocator = *block.binding->allocator;
    const auto ask = [&] {
      return allocator.allocate(block.size, *block.stream, detail::texture_alignment);
    };
    try {
      if (!has_shared_.load(std::memory_order_relaxed)) return ask();
      const std::uint64_t growths = detail::reservation_counts(allocator).growths;
      void* const pointer = ask();
      if (detail::reservation_counts(allocator).growths != growths) free_sent_tensors();
      return pointer;
    } catch (const OutOfMemory&) {
      if (!free_sent_tensors()) throw;
    }
    return ask();
  }

  void* allocate_natively(std::size_t bytes, c10::cuda::CUDAStream stream, quarry::Allocator& own) {
    const DeviceIndex device = stream.device_index();
    devices_[device].uses_native = true;
    for (bool has_trimmed = false;; has_trimmed = true) {
      try {
        limit_native(device, own);
        void* pointer = native.raw_alloc_with_stream(bytes, stream.stream());
        native_deleters_.add(pointer, native.raw_deleter());
        merge_native(device);
        return pointer;
      } catch (const c10::OutOfMemoryError&) {
        merge_native(device);
        if (has_trimmed) {
          report_refusal(bytes, stream);
          throw;
        }
      }
      for (const auto& allocator : detail::framework_allocators()) {
        if (allocator->device() == device) allocator->trim();
      }
    }
  }

  /// Leaves PyTorch's own allocator what Quarry's limit has room for.
  void limit_native(DeviceIndex device, quarry::Allocator& own) {
    DeviceState& state = devices_[device];
    double fraction = 1;
    if (own.limit()) {
      const auto total = static_cast<double>(bytes_in(1, device));
      const auto room = static_cast<double>(detail::reservation_counts(own).room);
      const std::scoped_lock lock(state.mutex);
      fraction =
          std::min(1.0, (static_cast<double>(state.statistics.native_bytes()) + room + 1) / total);
    }
    if (state.native_fraction.exchange(fraction) != fraction)
      native.setMemoryFraction(fraction, device);
  }

  void merge_native(DeviceIndex device) {
    const DeviceStats of_native = native.getDeviceStats(device);
    const std::scoped_lock lock(devices_[device].mutex);
    devices_[device].statistics.merge(of_native);
  }

  void merge_native_everywhere() {
    for (std::size_t device = 0; device < devices_.size(); ++device) {
      if (devices_[device].uses_native.load(std::memory_order_relaxed)) {
        merge_native(static_cast<DeviceIndex>(device));
      }
    }
  }

  /// What Quarry holds of a device, in allocators that were swapped out too, and PyTorch beside it.
  /// Nothing if Quarry has not opened the device.
  static std::optional<std::size_t> reserved_bytes(DeviceIndex device) {
    std::optional<std::size_t> bytes;
    for (const auto& allocator : detail::framework_allocators()) {
      if (allocator->device() == device)
        bytes = bytes.value_or(0) + allocator->stats().reserved_bytes;
    }
    return bytes;
  }

  /// Returns the device's statistics, and then calls `then` with them locked.
  template <class Then>
  DeviceStats with_statistics(DeviceIndex device, const Then& then) {
    DeviceStats of_native = native.getDeviceStats(device);
    if (!reserved_bytes(device)) return of_native;  // Asking must not open a device.
    const auto allocator = allocator_of(device);
    DeviceState& state = devices_.at(device);
    const std::scoped_lock lock(state.mutex);
    state.statistics.follow(allocator);
    state.statistics.merge(of_native);
    DeviceStats stats = state.statistics.report(of_native, reserved_bytes(device).value_or(0));
    then(state.statistics, of_native);
    return stats;
  }

  void report_refusal(std::size_t bytes, c10::cuda::CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    const DeviceStats stats = with_statistics(
        device, [](Statistics& statistics, const DeviceStats&) { statistics.count_refusal(); });
    const auto [free, total] = getMemoryInfo(device);
    history_.record({TraceEntry::OOM,
                     device,
                     free,
                     bytes,
                     stream.stream(),
                     {0, 0},
                     c10::getApproximateTime(),
                     history_.stack_trace(RecordContext::STATE)});
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(bytes),
                                     stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, stream.device());
    std::unique_lock lock(observers_mutex_);
    const std::vector<cca::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    const std::size_t allowed = allocator_of(device)->limit().value_or(total);
    for (const auto& observer : observers) observer(device, bytes, allowed, free);
  }

  TraceEntry entry(TraceEntry::Action action, const void* pointer, const Block& block,
                   StackTrace stack) {
    return {action,
            block.device(),
            reinterpret_cast<std::size_t>(pointer),
            block.requested,
            block.handle(),
            {0, 0},
            c10::getApproximateTime(),
            std::move(stack),
            "N/A",
            native.getUserMetadata()};
  }

  void tell_profiler(void* pointer, std::int64_t change, const Block& block) {
    if (!c10::memoryProfilingEnabled()) return;
    std::unique_lock lock(devices_[block.device()].mutex);
    const std::size_t allocated = devices_[block.device()].statistics.allocated_bytes();
    lock.unlock();
    c10::reportMemoryUsageToProfiler(pointer, change, allocated,
                                     block.binding->allocator->stats().reserved_bytes,
                                     {c10::kCUDA, block.device()});
  }

  static cca::SegmentInfo& add_segment(cca::SnapshotInfo& snapshot, DeviceIndex device,
                                       std::size_t size) {
    cca::SegmentInfo& segment = snapshot.segments.emplace_back();
    segment.device = device;
    segment.total_size = segment.blocks.emplace_back().size = size;
    segment.is_large = !Statistics::is_small(size);
    return segment;
  }

  void add_cached_segments(cca::SnapshotInfo& snapshot) const {
    std::map<DeviceIndex, std::size_t> listed;
    for (const cca::SegmentInfo& segment : snapshot.segments)
      listed[segment.device] += segment.total_size;
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      const std::size_t reserved = reserved_bytes(device).value_or(0);
      if (reserved > listed[device]) add_segment(snapshot, device, reserved - listed[device]);
    }
  }

  Blocks blocks_;
  NativeDeleters native_deleters_;
  std::atomic<bool> has_shared_{false};
  std::atomic<bool> nccl_registers_segments_{false};
  std::array<DeviceState, 64> devices_;
  History history_;
  std::mutex observers_mutex_;
  std::vector<cca::OutOfMemoryObserver> observers_;
};

/// Never destroyed, since tensors are freed while the process exits.
TorchAllocator* installed = nullptr;

void free_block(void* pointer) { installed->raw_delete(pointer); }

void trim_native(int device) { installed->empty_native_cache(static_cast<DeviceIndex>(device)); }

}  // namespace

/// Call it once, before PyTorch uses a GPU.
extern "C" [[gnu::visibility("default")]] void quarry_install_in_torch() {
  // PyTorch reads its settings late, and then insists that a backend in them has the allocator's
  // name.
  for (const char* variable : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (c10::utils::get_env(variable).value_or("").find("backend") == std::string::npos) continue;
    try {
      std::ignore = cca::CUDAAllocatorConfig::instance();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): PyTorch raises it again later.
    }
  }
  installed = new TorchAllocator(*cca::get());
  cca::allocator = installed;
  c10::SetAllocator(c10::kCUDA, installed, 1);  // This is the one that torch.accelerator reads.
}

}  // namespace quarry::torch
