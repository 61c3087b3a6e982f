#include "platform/pages.hpp"

#include <sys/mman.h>

#include "platform/epoch.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// CUDA's virtual memory. It belongs to no context, so it must be given back after a reset too.
class GpuPages final : public Pages {
 public:
  explicit GpuPages(Device device) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = location_of(device);
    check(driver.cuMemGetAllocationGranularity(&granularity_, &properties_,
                                               CU_MEM_ALLOC_GRANULARITY_MINIMUM),
          "querying the device's page size");
  }

  [[nodiscard]] std::size_t granularity() const override { return granularity_; }

  std::optional<Address> reserve_addresses(std::size_t bytes) override {
    CUdeviceptr start = 0;
    const CUresult status = driver.cuMemAddressReserve(&start, bytes, granularity_, 0, 0);
    return had_memory(status, "reserving addresses") ? std::optional(start) : std::nullopt;
  }

  void free_addresses(Address start, std::size_t bytes) noexcept override {
    give_back("free addresses", [&] { return driver.cuMemAddressFree(start, bytes); });
  }

  std::optional<Chunk> create(std::size_t bytes) override {
    CUmemGenericAllocationHandle chunk = 0;
    const CUresult status = driver.cuMemCreate(&chunk, bytes, &properties_, 0);
    return had_memory(status, "allocating device memory") ? std::optional(chunk) : std::nullopt;
  }

  void release(Chunk chunk) noexcept override {
    give_back("release device memory", [&] { return driver.cuMemRelease(chunk); });
  }

  bool map(Address start, std::size_t bytes, Chunk chunk) override {
    return had_memory(driver.cuMemMap(start, bytes, 0, chunk, 0), "mapping device memory");
  }

  void unmap(Address start, std::size_t bytes) noexcept override {
    give_back("unmap device memory", [&] { return driver.cuMemUnmap(start, bytes); });
  }

  bool open_to(Device user, Address start, std::size_t bytes) override {
    const CUmemAccessDesc access{location_of(user), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return had_memory(driver.cuMemSetAccess(start, bytes, &access, 1), "opening device memory");
  }

 private:
  template <class Call>
  static void give_back(const char* action, const Call& call) noexcept {
    if (forked) return;
    const CUresult status = call();
    if (status != CUDA_SUCCESS && status != CUDA_ERROR_DEINITIALIZED) {
      log(Level::warn, "could not ", action, ": CUDA error ", status);
    }
  }

  CUmemAllocationProp properties_{};
  std::size_t granularity_ = 0;
};

/// The kernel supplies a page when it is first touched, so a chunk is only a permission to touch.
class HostPages final : public Pages {
 public:
  /// A multiple of the page size of every processor that CUDA runs on.
  [[nodiscard]] std::size_t granularity() const override { return std::size_t{64} << 10U; }

  std::optional<Address> reserve_addresses(std::size_t bytes) override {
    void* start = mmap(nullptr, bytes, PROT_NONE, flags, -1, 0);
    if (start == MAP_FAILED) return std::nullopt;
    return reinterpret_cast<Address>(start);
  }

  void free_addresses(Address start, std::size_t bytes) noexcept override {
    munmap(pointer(start), bytes);
  }

  std::optional<Chunk> create(std::size_t /*bytes*/) override { return 0; }

  void release(Chunk /*chunk*/) noexcept override {}

  bool map(Address /*start*/, std::size_t /*bytes*/, Chunk /*chunk*/) override { return true; }

  void unmap(Address start, std::size_t bytes) noexcept override {
    vacate(start, bytes);
    mprotect(pointer(start), bytes, PROT_NONE);
  }

  void vacate(Address start, std::size_t bytes) noexcept override {
    madvise(pointer(start), bytes, MADV_DONTNEED);
  }

  bool open_to(Device /*user*/, Address start, std::size_t bytes) override {
    return mprotect(pointer(start), bytes, PROT_READ | PROT_WRITE) == 0;
  }

 private:
  static constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  static void* pointer(Address address) { return reinterpret_cast<void*>(address); }
};

}  // namespace

std::unique_ptr<Pages> Pages::of(Device device) {
  if (device.is_host()) return std::make_unique<HostPages>();
  return std::make_unique<GpuPages>(device);
}

}  // namespace quarry::detail
