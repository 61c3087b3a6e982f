#include "harness/subjects.hpp"

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <ostream>
#include <utility>

#include <quarry/quarry.hpp>

#include "platform/toolkit.hpp"

namespace quarry::test {
namespace {

/// A strategy as a user would write it. The base class has to supply everything else.
class UserStrategy final : public Allocator {
 public:
  explicit UserStrategy(Device device) : Allocator(device) {}

 private:
  void* do_allocate(std::size_t bytes, StreamRef /*stream*/) override {
    void* pointer = nullptr;
    if (device().is_host()) {
      return posix_memalign(&pointer, default_alignment, bytes) == 0 ? pointer : nullptr;
    }
    const DeviceGuard guard(device());
    const cudaError_t status = cudaMalloc(&pointer, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check_cuda(status, "cudaMalloc");
    return pointer;
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef /*stream*/) noexcept override {
    if (device().is_host()) return std::free(pointer);
    const DeviceGuard guard(device());
    if (cudaFree(pointer) != cudaSuccess) cudaGetLastError();
  }
};

/// A new strategy joins the conformance suite with a line here.
std::vector<Subject> strategies_under_test() {
  [[maybe_unused]] static const bool registered = [] {
    register_strategy({.name = "homemade", .make = [](Device device, const Spec& /*spec*/) {
                         return std::make_shared<UserStrategy>(device);
                       }});
    return true;
  }();
  return {
      {.strategy = "direct", .works_on_host = true},
      {.strategy = "caching", .caches = true},
      {.strategy = "async", .caches = true},
      {.strategy = "pool", .works_on_host = true, .caches = true},
#ifdef QUARRY_HAS_NVTX_MEMORY
      {.strategy = "pool", .variant = "sanitize", .caches = true, .waits = true},
#else
      {.strategy = "pool", .variant = "sanitize"},
#endif
      {.strategy = "pinned", .caches = true, .host_visible = true},
      {.strategy = "managed", .host_visible = true},
      {.strategy = "homemade", .works_on_host = true},
  };
}

}  // namespace

std::string Subject::spec(std::string_view options) const {
  std::string text = strategy;
  const char* separator = ":";
  for (const std::string_view option :
       {std::string_view(variant), {checked ? "check" : ""}, options}) {
    if (!option.empty()) text.append(std::exchange(separator, ",")).append(option);
  }
  return text;
}

std::shared_ptr<Allocator> Subject::make(std::string_view options) const {
  auto allocator = make_allocator(device, spec(options));
  if (checked) {
    allocator->set_misuse_handler([](const Misuse& misuse) { ADD_FAILURE() << misuse.message; });
  }
  return allocator;
}

std::ostream& operator<<(std::ostream& out, const Subject& subject) {
  return out << subject.strategy << (subject.variant.empty() ? "" : "_") << subject.variant
             << (subject.checked ? "_check" : "") << (subject.device.is_host() ? "_host" : "_gpu");
}

std::vector<Subject> subjects_on(Device device) {
  std::vector<Subject> subjects;
  for (Subject subject : strategies_under_test()) {
    if (device.is_host() && !subject.works_on_host) continue;
    subject.device = device;
    for (const bool checked : {false, true}) {
      subject.checked = checked;
      subjects.push_back(subject);
    }
  }
  return subjects;
}

}  // namespace quarry::test
