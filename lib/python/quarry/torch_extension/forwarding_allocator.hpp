#pragma once

// The build defines HAS_<name> for each virtual method that this PyTorch's interface has.

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstddef>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace quarry::torch {

namespace cca = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

/// The part of PyTorch's allocator interface that its own allocator goes on serving alone.
class ForwardingAllocator : public cca::CUDAAllocator {
 public:
  explicit ForwardingAllocator(cca::CUDAAllocator& own) noexcept : native(own) {}

  void init(int device_count) override { native.init(device_count); }
  bool initialized() override { return native.initialized(); }
  void enable(bool on) override { native.enable(on); }
  [[nodiscard]] bool isEnabled() const override { return native.isEnabled(); }
  bool isHistoryEnabled() override { return native.isHistoryEnabled(); }
  void setUserMetadata(const std::string& text) override { native.setUserMetadata(text); }
  std::string getUserMetadata() override { return native.getUserMetadata(); }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    native.copy_data(target, source, bytes);
  }

  std::vector<cca::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native.getExpandableSegmentSizes(device);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    native.recordAnnotation(fields);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    native.createOrIncrefPool(device, pool, std::move(source));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native.releasePool(device, pool);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native.setNoSplit(device, pool);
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

#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { native.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native.markCaptureEnd(device); }
#endif

#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return native.isCaptureContext(device); }
#endif

#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native.supportsUserMetadata(); }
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
  cca::CUDAAllocator& native;  ///< PyTorch's own allocator.
};

}  // namespace quarry::torch
