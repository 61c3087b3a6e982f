#pragma once

// The contexts, allocators and device memory of moderngpu 1.x. Every call has finished on return
// unless it takes a stream, and a free waits for all the device's work. What does not return a
// `cudaError_t` throws Quarry's exceptions. Everything but one `intrusive_ptr` is thread-safe.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <quarry/copy.hpp>
#include <quarry/detail/compat.hpp>
#include <quarry/event.hpp>

/// A shared handle to device memory of elements of this type.
#define MGPU_MEM(...) ::mgpu::intrusive_ptr<::mgpu::CudaDeviceMem<__VA_ARGS__>>

// The architectures that the caller's kernels are compiled for. It appears only in default
// arguments, which are evaluated in the caller's translation unit.
#ifdef __CUDA_ARCH_LIST__
#define QUARRY_DETAIL_CALLERS_ARCHITECTURES {__CUDA_ARCH_LIST__}
#else
#define QUARRY_DETAIL_CALLERS_ARCHITECTURES \
  {                                         \
  }
#endif

namespace quarry::detail {

template <class Step>
cudaError_t status_after(const Step& step) noexcept try {
  step();
  return cudaSuccess;
} catch (const std::exception& error) {
  return status_of(error);
}

}  // namespace quarry::detail

namespace mgpu {

/// An object that deletes itself when its last reference goes.
class CudaBase {
 public:
  CudaBase() = default;
  virtual ~CudaBase() = default;

  CudaBase(const CudaBase&) = delete;
  CudaBase& operator=(const CudaBase&) = delete;

  /// Adds a reference, and returns how many there are.
  virtual long AddRef() { return ++references_; }

  /// Drops a reference.
  virtual void Release() {
    if (--references_ == 0) delete this;
  }

 private:
  std::atomic<long> references_{0};
};

/// Holds a reference to a `CudaBase`.
template <class T>
class intrusive_ptr {
 public:
  /// Null.
  intrusive_ptr() noexcept = default;

  /// Adds a reference to `object`.
  intrusive_ptr(T* object) : object_(object) {  // NOLINT(*-explicit-*)
    if (object_ != nullptr) object_->AddRef();
  }

  /// Adds a reference to what `other` holds.
  intrusive_ptr(const intrusive_ptr& other) : intrusive_ptr(other.get()) {}

  /// The same for a derived class.
  template <class U>
    requires std::is_convertible_v<U*, T*>
  intrusive_ptr(const intrusive_ptr<U>& other)  // NOLINT(*-explicit-*)
      : intrusive_ptr(other.get()) {}

  /// Takes over `other`'s reference.
  intrusive_ptr(intrusive_ptr&& other) noexcept { swap(other); }

  /// Drops this reference and holds `other`'s.
  intrusive_ptr& operator=(intrusive_ptr other) noexcept {
    swap(other);
    return *this;
  }

  ~intrusive_ptr() {
    if (object_ != nullptr) object_->Release();
  }

  /// Holds `object` instead.
  void reset(T* object = nullptr) { intrusive_ptr(object).swap(*this); }

  /// Exchanges references.
  void swap(intrusive_ptr& other) noexcept { std::swap(object_, other.object_); }

  /// \name The object
  /// \{
  T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  // NOLINTNEXTLINE(*-explicit-*)
  operator T*() const noexcept { return object_; }
  /// \}

 private:
  T* object_ = nullptr;
};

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
    static_cast<void>(quarry::Device(ordinal).properties());  // Its errors are the clearer ones.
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

/// A source of device memory, to be subclassed.
class CudaAlloc : public CudaBase {
 public:
  /// An allocator of `device`.
  explicit CudaAlloc(CudaDevice& device) : device_(device) {}

  /// Stores the address of `bytes` of new memory in `pointer`.
  virtual cudaError_t Malloc(std::size_t bytes, void** pointer) = 0;

  /// Frees memory from `Malloc`, and returns whether it knew the pointer.
  virtual bool Free(void* pointer) = 0;

  /// Gives cached memory back to the device.
  virtual void Clear() = 0;

  /// The GPU whose memory this is.
  CudaDevice& Device() const noexcept { return device_; }

 private:
  CudaDevice& device_;
};

/// A shared handle to an allocator.
using AllocPtr = intrusive_ptr<CudaAlloc>;

/// Takes memory from a Quarry context. Every context of moderngpu's starts with one of these over
/// the device's standard context.
class CudaAllocQuarry : public CudaAlloc {
 public:
  /// Follows `context`'s allocator, through swaps too.
  explicit CudaAllocQuarry(quarry::Context context)
      : CudaAlloc(CudaDevice::ByOrdinal(context.device().ordinal())),
        context_(std::move(context)) {}

  /// Has an allocator of its own, made from `spec`.
  CudaAllocQuarry(CudaDevice& device, std::string_view spec)
      : CudaAllocQuarry(quarry::Context::create(device.Ordinal(), cudaStreamLegacy)) {
    context_.set_allocator(spec);
  }

  cudaError_t Malloc(std::size_t bytes, void** pointer) override {
    *pointer = nullptr;
    return quarry::detail::status_after([&] { *pointer = quarry::allocate_raw(context_, bytes); });
  }

  bool Free(void* pointer) override { return quarry::free_raw(pointer); }

  void Clear() override { context_.allocator()->trim(); }

  /// The counters of the context's allocator.
  quarry::Stats Stats() const { return context_.allocator()->stats(); }

 private:
  quarry::Context context_;
};

/// `cudaMalloc` and `cudaFree` for each block.
class CudaAllocSimple : public CudaAllocQuarry {
 public:
  /// An allocator of `device`.
  explicit CudaAllocSimple(CudaDevice& device) : CudaAllocQuarry(device, "direct") {}
};

/// Keeps freed blocks for later requests of about their size.
class CudaAllocBuckets : public CudaAlloc {
 public:
  /// An allocator of `device`, whose capacity is the whole of it.
  explicit CudaAllocBuckets(CudaDevice& device)
      : CudaAlloc(device),
        cached_(device, "caching"),
        uncached_(device),
        capacity_(device.Prop().totalGlobalMem) {}

  cudaError_t Malloc(std::size_t bytes, void** pointer) override {
    const cudaError_t status = (bytes <= largest_ ? cached_ : uncached_).Malloc(bytes, pointer);
    keep_to_capacity();
    return status;
  }

  bool Free(void* pointer) override {
    const bool was_known = quarry::free_raw(pointer);
    keep_to_capacity();
    return was_known;
  }

  void Clear() override { cached_.Clear(); }

  /// The bytes held from the device, live or cached.
  std::size_t Allocated() const {
    return cached_.Stats().reserved_bytes + uncached_.Stats().reserved_bytes;
  }

  /// The bytes that are live.
  std::size_t Committed() const {
    return cached_.Stats().live_bytes + uncached_.Stats().live_bytes;
  }

  /// The `Allocated` bytes beyond which nothing is cached. Live memory may go beyond it.
  std::size_t Capacity() const noexcept { return capacity_; }

  /// Sets the capacity, and the size of the largest block that is cached.
  void SetCapacity(std::size_t capacity, std::size_t max_object_size) {
    capacity_ = capacity;
    largest_ = max_object_size;
    Clear();
  }

  /// Whether its counters agree with each other.
  bool SanityCheck() const { return Committed() <= Allocated(); }

 private:
  void keep_to_capacity() noexcept {
    quarry::detail::status_after([&] {
      if (Allocated() > capacity_) cached_.Clear();
    });
  }

  CudaAllocQuarry cached_;
  CudaAllocSimple uncached_;
  std::atomic<std::size_t> capacity_;
  std::atomic<std::size_t> largest_{std::numeric_limits<std::size_t>::max()};
};

/// Copies `count` elements from the device to the host.
template <class T>
cudaError_t copyDtoH(T* target, const T* source, std::size_t count) {
  return quarry::detail::status_after([&] {
    quarry::detail::copy_bytes(target, source, quarry::detail::checked_bytes(count, sizeof(T)));
  });
}

/// The same, after resizing `target` to `count`.
template <class T>
cudaError_t copyDtoH(std::vector<T>& target, const T* source, std::size_t count) {
  const cudaError_t status = quarry::detail::status_after([&] {
    quarry::detail::check_holds(source, quarry::detail::checked_bytes(count, sizeof(T)));
    target.resize(count);
  });
  return status == cudaSuccess ? mgpu::copyDtoH(target.data(), source, count) : status;
}

/// Copies `count` elements from the host to the device.
template <class T>
cudaError_t copyHtoD(T* target, const T* source, std::size_t count) {
  return mgpu::copyDtoH(target, source, count);  // The pointers tell the direction.
}

/// Copies all of `source` to the device.
template <class T>
cudaError_t copyHtoD(T* target, const std::vector<T>& source) {
  return mgpu::copyHtoD(target, source.data(), source.size());
}

/// Queues a copy of `count` elements within the device on `stream`.
template <class T>
cudaError_t copyDtoD(T* target, const T* source, std::size_t count,
                     quarry::StreamRef stream = cudaStream_t{}) {
  return quarry::detail::status_after([&] {
    const std::size_t bytes = quarry::detail::checked_bytes(count, sizeof(T));
    quarry::detail::check_holds(target, bytes);
    quarry::detail::check_holds(source, bytes);
    quarry::check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream),
                       "copying memory");
  });
}

/// Owns elements in device memory. A copy past either end returns `cudaErrorInvalidValue`.
template <class T>
class CudaDeviceMem : public CudaBase {
 public:
  /// `count` uninitialised elements from `allocator`.
  CudaDeviceMem(AllocPtr allocator, std::size_t count)
      : allocator_(std::move(allocator)), size_(count) {
    const std::size_t bytes = quarry::detail::checked_bytes(count, sizeof(T));
    static_cast<void>(quarry::detail::take_failure());
    const cudaError_t status = bytes == 0 ? cudaSuccess : allocator_->Malloc(bytes, &data_);
    claim_ = quarry::detail::RawDeleter(data_);
    if (status == cudaSuccess) return;
    const std::string action = "allocating " + std::to_string(bytes) + " bytes on device " +
                               std::to_string(allocator_->Device().Ordinal());
    if (status != cudaErrorMemoryAllocation) throw quarry::CudaError(status, action);
    const std::string cause = quarry::detail::take_failure();
    throw quarry::OutOfMemory(bytes, cause.empty() ? "out of memory while " + action : cause);
  }

  ~CudaDeviceMem() override {
    if (data_ != nullptr && !claim_.is_outdated(data_)) allocator_->Free(data_);
  }

  /// The first element.
  T* get() const noexcept { return static_cast<T*>(data_); }

  /// Lets it be passed to kernels as it is.
  operator T*() const noexcept { return get(); }  // NOLINT(*-explicit-*)

  /// The number of elements.
  std::size_t Size() const noexcept { return size_; }

  /// \name Copies of the `bytes` from byte `offset` on, to or from the host or other device memory
  /// \{
  cudaError_t ToHost(std::size_t offset, std::size_t bytes, void* target) const {
    return with_part(offset, bytes,
                     [&](void* part) { quarry::detail::copy_bytes(target, part, bytes); });
  }
  cudaError_t FromHost(std::size_t offset, std::size_t bytes, const void* source) {
    return with_part(offset, bytes,
                     [&](void* part) { quarry::detail::copy_bytes(part, source, bytes); });
  }
  cudaError_t ToDevice(std::size_t offset, std::size_t bytes, void* target) const {
    return ToHost(offset, bytes, target);
  }
  cudaError_t FromDevice(std::size_t offset, std::size_t bytes, const void* source) {
    return FromHost(offset, bytes, source);
  }
  /// \}

  /// \name Copies of the first `count` elements
  /// \{
  cudaError_t ToHost(T* target, std::size_t count) const {
    return count <= size_ ? ToHost(0, count * sizeof(T), target) : cudaErrorInvalidValue;
  }
  cudaError_t FromHost(const T* source, std::size_t count) {
    return count <= size_ ? FromHost(0, count * sizeof(T), source) : cudaErrorInvalidValue;
  }
  cudaError_t ToDevice(T* target, std::size_t count) const { return ToHost(target, count); }
  cudaError_t FromDevice(const T* source, std::size_t count) { return FromHost(source, count); }
  /// \}

  /// Resizes `target` to `count`, and copies that many elements to it.
  cudaError_t ToHost(std::vector<T>& target, std::size_t count) const {
    return count <= size_ ? mgpu::copyDtoH(target, get(), count) : cudaErrorInvalidValue;
  }

  /// The same for all the elements.
  cudaError_t ToHost(std::vector<T>& target) const { return ToHost(target, size_); }

  /// Copies the first `count` elements of `source`.
  cudaError_t FromHost(const std::vector<T>& source, std::size_t count) {
    return count <= source.size() ? FromHost(source.data(), count) : cudaErrorInvalidValue;
  }

  /// Copies all of `source`.
  cudaError_t FromHost(const std::vector<T>& source) { return FromHost(source, source.size()); }

 private:
  template <class Step>
  cudaError_t with_part(std::size_t offset, std::size_t bytes, const Step& step) const {
    return quarry::detail::status_after([&] {
      quarry::detail::check_range(offset, bytes, size_ * sizeof(T));
      const quarry::DeviceGuard guard(allocator_->Device().Ordinal());
      step(static_cast<std::byte*>(data_) + offset);
    });
  }

  AllocPtr allocator_;
  void* data_ = nullptr;
  std::size_t size_;
  quarry::detail::RawDeleter claim_;
};

/// Makes device memory from an allocator that can be changed at any time.
class CudaMemSupport : public CudaBase {
 public:
  /// Starts with the allocator of `device`'s standard context.
  explicit CudaMemSupport(CudaDevice& device)
      : device_(device),
        standard_(quarry::Context::for_device(device.Ordinal())),
        allocator_(new CudaAllocQuarry(standard_)) {}

  /// The GPU.
  CudaDevice& Device() const noexcept { return device_; }

  /// Takes new memory from `allocator`. What exists goes back to the allocator that made it.
  void SetAllocator(CudaAlloc* allocator) {
    AllocPtr held(allocator);
    if (allocator == nullptr || allocator->Device().Ordinal() != device_.Ordinal()) {
      throw quarry::InvalidArgument("the allocator is null, or is of another device");
    }
    const std::scoped_lock lock(mutex_);
    allocator_.swap(held);
  }

  /// The allocator, which the next `SetAllocator` lets go of.
  CudaAlloc* GetAllocator() const { return allocator(); }

  /// `count` uninitialised elements.
  template <class T>
  MGPU_MEM(T)
  Malloc(std::size_t count) {
    return new CudaDeviceMem<T>(allocator(), count);
  }

  /// A copy of the `count` elements at `host`.
  template <class T>
  MGPU_MEM(T)
  Malloc(const T* host, std::size_t count) {
    MGPU_MEM(T) memory = Malloc<T>(count);
    quarry::detail::copy_bytes(memory->get(), host, count * sizeof(T));
    return memory;
  }

  /// A copy of `host`.
  template <class T>
  MGPU_MEM(T)
  Malloc(const std::vector<T>& host) {
    return Malloc(host.data(), host.size());
  }

  /// `count` copies of `value`.
  template <class T>
  MGPU_MEM(T)
  Fill(std::size_t count, T value) {
    return make<T>(count, [&](quarry::View<T> all) { standard_.fill(all, value); });
  }

  /// Element i is `first + i * step`.
  template <class T>
  MGPU_MEM(T)
  FillAscending(std::size_t count, T first, T step) {
    return make<T>(count, [&](quarry::View<T> all) { standard_.ascending(all, first, step); });
  }

  /// Uniform values: integers in [min, max], reals in [min, max).
  template <class T>
  MGPU_MEM(T)
  GenRandom(std::size_t count, T min, T max) {
    if (min == max) return Fill(count, min);
    return make<T>(count, [&](quarry::View<T> all) { standard_.random(all, min, max); });
  }

  /// The same, in order.
  template <class T>
  MGPU_MEM(T)
  SortRandom(std::size_t count, T min, T max) {
    if (min == max) return Fill(count, min);
    return make<T>(count, [&](quarry::View<T> all) { standard_.sorted_random(all, min, max); });
  }

  /// Element i is `function(i)`, called in order on this thread.
  template <class T, class Function>
  MGPU_MEM(T)
  GenFunc(std::size_t count, Function function) {
    return make<T>(count, [&](quarry::View<T> all) { standard_.generate_on_host(all, function); });
  }

 private:
  AllocPtr allocator() const {
    const std::scoped_lock lock(mutex_);
    return allocator_;
  }

  template <class T, class Write>
  MGPU_MEM(T)
  make(std::size_t count, const Write& write) {
    MGPU_MEM(T) memory = Malloc<T>(count);
    write(standard_.view(memory->get(), count));
    standard_.synchronize();
    return memory;
  }

  CudaDevice& device_;
  quarry::Context standard_;
  mutable std::mutex mutex_;
  AllocPtr allocator_;
};

/// A GPU, a stream, an allocator, and the odds and ends that moderngpu's algorithms need.
class CudaContext : public CudaMemSupport {
 public:
  /// A context of `device` on `stream`, which must outlive it.
  CudaContext(CudaDevice& device, cudaStream_t stream) : CudaMemSupport(device), stream_(stream) {}

  /// A context that shares `stream`.
  explicit CudaContext(const quarry::Stream& stream)
      : CudaContext(CudaDevice::ByOrdinal(stream.device().ordinal()), stream.get()) {
    shared_stream_ = stream;
  }

  /// The process's one context on stream 0 of a GPU, or of the current one.
  static CudaContext& StandardContext(int ordinal = -1) {
    static std::mutex mutex;
    static auto& contexts = *new std::map<int, intrusive_ptr<CudaContext>>;
    CudaDevice& device = ordinal == -1 ? CudaDevice::Selected() : CudaDevice::ByOrdinal(ordinal);
    const std::scoped_lock lock(mutex);
    intrusive_ptr<CudaContext>& context = contexts[device.Ordinal()];
    if (!context) context.reset(new CudaContext(device, nullptr));
    context->recover_from_reset();
    return *context;
  }

  /// The stream to launch kernels on.
  cudaStream_t Stream() const noexcept { return stream_; }

  /// A second stream.
  cudaStream_t AuxStream() const noexcept { return aux_stream_; }

  /// An event to order the two with.
  cudaEvent_t Event() const noexcept { return event_.get(); }

  /// 4 KiB of page-locked host memory.
  int* PageLocked() {
    const std::scoped_lock lock(page_mutex_);
    if (page_.empty()) {
      const auto pinned = quarry::Context::create(Device().Ordinal(), cudaStreamLegacy);
      pinned.set_allocator("pinned");
      page_ = pinned.allocate<int>(4096 / sizeof(int));
    }
    return page_.data();
  }

  /// \name The timer, and its methods
  /// \{
  CudaTimer& Timer() noexcept { return timer_; }
  void Start() { timer_.Start(); }
  double Split() { return timer_.Split(); }
  double Throughput(std::size_t count, std::size_t iterations) {
    return timer_.Throughput(count, iterations);
  }
  /// \}

  /// \name The device's methods
  /// \{
  int NumSMs() const noexcept { return Device().NumSMs(); }
  int ArchVersion() const noexcept { return Device().ArchVersion(); }
  int PTXVersion(std::initializer_list<int> compiled = QUARRY_DETAIL_CALLERS_ARCHITECTURES) const {
    return Device().PTXVersion(compiled);
  }
  std::string DeviceString() const { return Device().DeviceString(); }
  void SetActive() const { Device().SetActive(); }
  /// \}

 private:
  void recover_from_reset() {
    const auto probe = [&] { static_cast<void>(aux_stream_.capturing()); };
    if (quarry::detail::status_after(probe) != cudaErrorContextIsDestroyed) return;
    event_ = quarry::detail::create_event(Device().Ordinal(), cudaEventDisableTiming);
    timer_.Start();
    const std::scoped_lock lock(page_mutex_);
    page_ = {};
    aux_stream_ = quarry::detail::create_blocking_stream(Device().Ordinal());
  }

  cudaStream_t stream_;
  std::optional<quarry::Stream> shared_stream_;
  quarry::Stream aux_stream_ = quarry::detail::create_blocking_stream(Device().Ordinal());
  std::shared_ptr<CUevent_st> event_ =
      quarry::detail::create_event(Device().Ordinal(), cudaEventDisableTiming);
  CudaTimer timer_{Device()};
  std::mutex page_mutex_;
  quarry::Buffer<int> page_;
};

/// A shared handle to a context.
using ContextPtr = intrusive_ptr<CudaContext>;

/// Makes a GPU current, and returns a context on `stream`, which must outlive it.
inline ContextPtr CreateCudaDeviceAttachStream(int ordinal, cudaStream_t stream) {
  CudaDevice& device = CudaDevice::ByOrdinal(ordinal);
  device.SetActive();
  return new CudaContext(device, stream);
}

/// The same on the current GPU.
inline ContextPtr CreateCudaDeviceAttachStream(cudaStream_t stream) {
  return CreateCudaDeviceAttachStream(CudaDevice::Selected().Ordinal(), stream);
}

/// Makes a GPU current, and returns a context on stream 0.
inline ContextPtr CreateCudaDevice(int ordinal) {
  return CreateCudaDeviceAttachStream(ordinal, nullptr);
}

/// Makes a GPU current, and returns a context with a stream of its own, which stream 0 waits for.
inline ContextPtr CreateCudaDeviceStream(int ordinal) {
  CudaDevice::ByOrdinal(ordinal).SetActive();
  return new CudaContext(quarry::detail::create_blocking_stream(ordinal));
}

namespace detail {

inline int choose_device(int argc, const char* const* argv, bool print_info) {
  const std::string_view text = argc >= 2 ? argv[1] : "0";
  const char* const last = text.data() + text.size();
  int ordinal = 0;
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, ordinal);
  if (error != std::errc() || end != last) {
    throw quarry::InvalidArgument("\"" + std::string(text) + "\" is not the ordinal of a device");
  }
  if (print_info) std::fputs(CudaDevice::ByOrdinal(ordinal).DeviceString().c_str(), stdout);
  return ordinal;
}

}  // namespace detail

/// `CreateCudaDevice` on the GPU that `argv[1]` names, or else on GPU 0.
inline ContextPtr CreateCudaDevice(int argc, const char* const* argv, bool print_info = false) {
  return CreateCudaDevice(detail::choose_device(argc, argv, print_info));
}

/// `CreateCudaDeviceStream`, likewise.
inline ContextPtr CreateCudaDeviceStream(int argc, const char* const* argv,
                                         bool print_info = false) {
  return CreateCudaDeviceStream(detail::choose_device(argc, argv, print_info));
}

}  // namespace mgpu
