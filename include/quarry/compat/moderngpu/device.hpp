#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include <quarry/detail/compat.hpp>
#include <quarry/event.hpp>

// The architectures that the caller's kernels are compiled for. It appears only in default
// arguments, which are evaluated in the caller's translation unit.
#ifdef __CUDA_ARCH_LIST__
#define QUARRY_DETAIL_CALLERS_ARCHITECTURES {__CUDA_ARCH_LIST__}
#else
#define QUARRY_DETAIL_CALLERS_ARCHITECTURES \
  {                                         \
  }
#endif

namespace mgpu {

/// A GPU. There is one object for each, which lasts as long as the process.
class CudaDevice {
 public:
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;

  /// The number of GPUs.
  static int DeviceCount() { return static_cast<int>(quarry::Device::gpus().size()); }

  /// The GPU with this ordinal. Throws, and says why, if there is none.
  static CudaDevice& ByOrdinal(int ordinal) {
    static std::mutex mutex;
    static auto& devices = *new std::map<int, CudaDevice*>;
    const std::scoped_lock lock(mutex);
    if (!devices.contains(ordinal)) devices.emplace(ordinal, new CudaDevice(ordinal));
    return *devices.at(ordinal);
  }

  /// The calling thread's current GPU.
  static CudaDevice& Selected() { return ByOrdinal(quarry::Device::current().ordinal()); }

  /// CUDA's description of it.
  const cudaDeviceProp& Prop() const noexcept { return properties_; }

  /// Its CUDA ordinal.
  int Ordinal() const noexcept { return ordinal_; }

  /// Its number of streaming multiprocessors.
  int NumSMs() const noexcept { return properties_.multiProcessorCount; }

  /// Its compute capability: 900 for 9.0.
  int ArchVersion() const noexcept { return 100 * properties_.major + 10 * properties_.minor; }

  /// The `__CUDA_ARCH__` of the caller's kernels as they run on it; outside nvcc, `ArchVersion`.
  /// Leave the argument alone.
  int PTXVersion(std::initializer_list<int> compiled = QUARRY_DETAIL_CALLERS_ARCHITECTURES) const {
    int best = compiled.size() == 0 ? ArchVersion() : 0;
    for (const int version : compiled) {
      if (version <= ArchVersion()) best = std::max(best, version);
    }
    return best;
  }

  /// A line that describes it.
  std::string DeviceString() const {
    return std::string(properties_.name) + " (device " + std::to_string(ordinal_) + ", sm_" +
           std::to_string(ArchVersion() / 10) + "): " + std::to_string(NumSMs()) + " SMs, " +
           std::to_string(properties_.totalGlobalMem >> 20U) + " MiB\n";
  }

  /// Makes it the calling thread's current GPU.
  void SetActive() const { quarry::check_cuda(cudaSetDevice(ordinal_), "switching device"); }

 private:
  explicit CudaDevice(int ordinal) : ordinal_(ordinal) {
    static_cast<void>(quarry::Device(ordinal).properties());  // Its error is clearer than CUDA's.
    quarry::check_cuda(cudaGetDeviceProperties(&properties_, ordinal), "querying the device");
  }

  int ordinal_;
  cudaDeviceProp properties_{};
};

/// Owns an event of the current GPU.
class CudaEvent {
 public:
  /// An event with these `cudaEvent...` flags.
  explicit CudaEvent(unsigned flags = cudaEventDefault)
      : event_(quarry::detail::create_event(quarry::Device::current(), flags)) {}

  /// Lets it be passed to CUDA calls as it is.
  operator cudaEvent_t() const noexcept { return event_.get(); }  // NOLINT(*-explicit-*)

  /// Exchanges events.
  void Swap(CudaEvent& other) noexcept { event_.swap(other.event_); }

 private:
  std::shared_ptr<CUevent_st> event_;
};

/// Times the work on all of a GPU's streams.
class CudaTimer {
 public:
  /// A timer of `device` that is already running.
  explicit CudaTimer(const CudaDevice& device = CudaDevice::Selected())
      : device_(device.Ordinal()), timer_(quarry::Stream::legacy(device_)) {}

  /// Waits for the device, and starts from zero.
  void Start() {
    wait();
    const std::scoped_lock lock(mutex_);
    timer_.restart();
  }

  /// Waits for the device, returns the seconds since the start, and starts again.
  double Split() {
    wait();
    const std::scoped_lock lock(mutex_);
    const double seconds = timer_.elapsed().count();
    timer_.restart();
    return seconds;
  }

  /// The items per second of `iterations` passes over `count` items, by a `Split`.
  double Throughput(std::size_t count, std::size_t iterations) {
    return static_cast<double>(count) * static_cast<double>(iterations) / Split();
  }

 private:
  void wait() const {
    const quarry::DeviceGuard guard(device_);
    quarry::check_cuda(cudaDeviceSynchronize(), "waiting for the device");
  }

  quarry::Device device_;
  std::mutex mutex_;
  quarry::Timer timer_;
};

}  // namespace mgpu

#endif
