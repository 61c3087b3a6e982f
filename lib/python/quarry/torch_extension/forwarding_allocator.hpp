#pragma once

// PyTorch's allocator interface changes between releases. The build defines HAS_<word> if this
// PyTorch's interface has that word, which is the name of a method or of a parameter.

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace quarry::torch {

namespace cca = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;
using cca::DeviceStats;
using cca::RecordContext;
using cca::TraceEntry;

/// As many as Quarry addresses.
constexpr std::size_t max_gpus = 64;

/// The allocator of a `MemPool`, which is a plain pointer before PyTorch 2.11 and then a shared
/// one.
template <class Pointer>
Pointer last_parameter_of(void (cca::CUDAAllocator::*)(DeviceIndex, MempoolId_t, Pointer));
using PoolSource = decltype(last_parameter_of(&cca::CUDAAllocator::createOrIncrefPool));

struct HistorySettings {
  bool is_on = false;
  cca::CreateContextFn gather = nullptr;
  std::size_t most_entries = 1;
  RecordContext when = RecordContext::NEVER;
  bool clears = false;
  std::set<TraceEntry::Action> skipped{};
};

/// Passes the whole interface on to PyTorch's own allocator. Each class that is built on it takes
/// over one job.
class ForwardingAllocator : public cca::CUDAAllocator {
 public:
  using CUDAAllocator::recordStream;

  explicit ForwardingAllocator(cca::CUDAAllocator& own) noexcept : native(own) {}

  std::string name() override { return native.name(); }
  void init(int device_count) override { native.init(device_count); }
  bool initialized() override { return native.initialized(); }
  void enable(bool on) override { native.enable(on); }
  [[nodiscard]] bool isEnabled() const override { return native.isEnabled(); }

  // Blocks

  c10::DataPtr allocate(std::size_t bytes) override { return native.allocate(bytes); }
  void* raw_alloc(std::size_t bytes) override { return native.raw_alloc(bytes); }
  void raw_delete(void* pointer) override { native.raw_delete(pointer); }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return native.raw_deleter(); }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    return native.raw_alloc_with_stream(bytes, stream);
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    native.recordStream(data, stream);
  }

  void* getBaseAllocation(void* pointer, std::size_t* size) override {
    return native.getBaseAllocation(pointer, size);
  }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    native.copy_data(target, source, bytes);
  }

  // Limits, caches and statistics

  double getMemoryFraction(DeviceIndex device) override { return native.getMemoryFraction(device); }
  void emptyCache(MempoolId_t pool) override { native.emptyCache(pool); }
  DeviceStats getDeviceStats(DeviceIndex device) override { return native.getDeviceStats(device); }
  void resetPeakStats(DeviceIndex device) override { native.resetPeakStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { native.resetAccumulatedStats(device); }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native.setMemoryFraction(fraction, device);
  }

  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    native.cacheInfo(device, largest);
  }

  // Private pools

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    native.beginAllocateToPool(device, pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    native.endAllocateToPool(device, pool);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, PoolSource source) override {
    native.createOrIncrefPool(device, pool, std::move(source));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native.releasePool(device, pool);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return native.getPoolUseCount(device, pool);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native.checkPoolLiveAllocations(device, pool, expected);
  }

  std::shared_ptr<cca::AllocatorState> getCheckpointState(DeviceIndex device,
                                                          MempoolId_t pool) override {
    return native.getCheckpointState(device, pool);
  }

  cca::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                              std::shared_ptr<cca::AllocatorState> saved) override {
    return native.setCheckpointPoolState(device, std::move(saved));
  }

  // History

  bool isHistoryEnabled() override { return native.isHistoryEnabled(); }
  void pushCompileContext(std::string& context) override { native.pushCompileContext(context); }
  void popCompileContext() override { native.popCompileContext(); }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    native.recordAnnotation(fields);
  }

  void attachAllocatorTraceTracker(cca::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker(std::move(tracker));
  }

  void attachOutOfMemoryObserver(cca::OutOfMemoryObserver observer) override {
    native.attachOutOfMemoryObserver(std::move(observer));
  }

  // Other processes and other GPUs

  cca::ShareableHandle shareIpcHandle(void* pointer) override {
    return native.shareIpcHandle(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native.getIpcDevPtr(std::move(handle));
  }

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native.enablePeerAccess(user, owner);
  }

  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          std::size_t bytes, cudaStream_t stream, bool are_peers) override {
    return native.memcpyAsync(target, target_device, source, source_device, bytes, stream,
                              are_peers);
  }

  // Methods whose parameters have changed

#ifdef HAS_use_on_oom
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) final {
    native.setUseOnOOM(device, pool, lends);
    if (lends) note_lending_pool(device);
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) final {
    native.setUseOnOOM(device, pool);
    note_lending_pool(device);
  }
#endif

#ifdef HAS_skip_actions
  void recordHistory(bool on, cca::CreateContextFn gather, std::size_t most_entries,
                     RecordContext when, bool clears,
                     const std::vector<std::string>& skipped) final {
    native.recordHistory(on, gather, most_entries, when, clears, skipped);
    HistorySettings settings{on, gather, most_entries, when, clears};
    for (const std::string& action : skipped) {
      settings.skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    configure_history(settings);
  }
#else
  void recordHistory(bool on, cca::CreateContextFn gather, std::size_t most_entries,
                     RecordContext when, bool clears) final {
    native.recordHistory(on, gather, most_entries, when, clears);
    configure_history({on, gather, most_entries, when, clears});
  }
#endif

#ifdef HAS_include_traces
  cca::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) final {
    return complete_snapshot(native.snapshot(pool, with_traces), pool);
  }
#else
  cca::SnapshotInfo snapshot(MempoolId_t pool) final {
    return complete_snapshot(native.snapshot(pool), pool);
  }
#endif

  // Methods that came after PyTorch 2.8

#ifdef HAS_getUserMetadata
  void setUserMetadata(const std::string& text) override { native.setUserMetadata(text); }
  std::string getUserMetadata() override { return native.getUserMetadata(); }
#endif

#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native.supportsUserMetadata(); }
#endif

#ifdef HAS_getExpandableSegmentSizes
  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native.getExpandableSegmentSizes(device);
  }
#endif

#ifdef HAS_setNoSplit
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native.setNoSplit(device, pool);
  }
#endif

#ifdef HAS_getContextForPointer
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return native.getContextForPointer(pointer);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* pointer, const std::string& text) override {
    native.annotateMemory(pointer, text);
  }
#endif

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) override {
    return native.allocateWithAddress(bytes, address);
  }
#endif

#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { native.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native.markCaptureEnd(device); }
#endif

#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return native.isCaptureContext(device); }
#endif

#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(cca::OomRejectionObserver observer) override {
    native.attachOomRejectionObserver(std::move(observer));
  }
#endif

#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(
      DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small, std::size_t address,
      std::size_t reserved, std::size_t segment, cca::Expandable_Segments_Handle_Type type,
      const std::vector<std::pair<std::size_t, std::size_t>>& mapped) override {
    native.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, segment,
                                    type, mapped);
  }
#endif

 protected:
  /// A private pool may from now on serve when memory runs out.
  virtual void note_lending_pool(DeviceIndex /*device*/) {}
  virtual void configure_history(const HistorySettings& /*settings*/) {}

  /// Adds to the snapshot of PyTorch's own allocator.
  virtual cca::SnapshotInfo complete_snapshot(cca::SnapshotInfo snapshot, MempoolId_t /*pool*/) {
    return snapshot;
  }

  cca::CUDAAllocator& native;  ///< PyTorch's own allocator.
};

}  // namespace quarry::torch
