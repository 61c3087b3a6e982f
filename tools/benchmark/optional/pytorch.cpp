#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <new>

#include "benchmark/peers/peer.hpp"

namespace quarry::bench {
namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

/// PyTorch has one allocator to a process. Each of these finds it empty and leaves it so.
class PyTorch final : public tools::InlinedTarget<PyTorch> {
 public:
  PyTorch(const Setup& setup, bool expandable)
      : streams_(setup), device_(static_cast<c10::DeviceIndex>(setup.device().ordinal())) {
    cache::init(c10::cuda::device_count());
    c10::CachingAllocator::setAllocatorSettings(expandable ? "expandable_segments:True"
                                                           : "expandable_segments:False");
    cache::resetPeakStats(device_);
    if (setup.limit) {
      const auto total = static_cast<double>(setup.device().memory().total_bytes);
      cache::setMemoryFraction(std::min(1.0, static_cast<double>(*setup.limit) / total), device_);
    }
  }

  ~PyTorch() override {
    cache::emptyCache();
    cache::setMemoryFraction(1.0, device_);
  }

  void* allocate(std::size_t bytes, std::size_t stream) override {
    try {
      return cache::raw_alloc_with_stream(bytes, streams_[stream]);
    } catch (const c10::OutOfMemoryError&) {
      throw std::bad_alloc();
    }
  }

  void deallocate(void* pointer, std::size_t /*bytes*/, std::size_t /*stream*/) override {
    cache::raw_delete(pointer);
  }

  [[nodiscard]] std::optional<std::size_t> peak_reserved_bytes() const override {
    constexpr auto all = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return cache::getDeviceStats(device_).reserved_bytes[all].peak;
  }

 private:
  PeerStreams streams_;
  c10::DeviceIndex device_;
};

}  // namespace

QUARRY_PEER_ENTRY tools::Target* make_pytorch(const Setup& setup) {
  return new PyTorch(setup, /*expandable=*/false);
}

QUARRY_PEER_ENTRY tools::Target* make_pytorch_expandable(const Setup& setup) {
  return new PyTorch(setup, /*expandable=*/true);
}

}  // namespace quarry::bench
