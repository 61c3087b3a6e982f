#include <string>

#include <quarry/quarry.h>
#include <quarry/context.hpp>
#include <quarry/detail/frameworks.hpp>
#include <quarry/diagnostics.hpp>
#include <quarry/error.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "interop/c_status.hpp"
#include "platform/other_contexts.hpp"
#include "process/registry.hpp"

namespace quarry {
namespace {

using detail::last_error;
using detail::status_of_call;
using detail::ThreadText;

Device device_of(int device) {
  if (device == QUARRY_CURRENT_GPU) return Device::current();
  if (device == QUARRY_HOST) return Device::host();
  if (device < 0) throw InvalidArgument("there is no device " + std::to_string(device));
  return device;
}

std::shared_ptr<Allocator> allocator_of(int device) {
  return Context::for_device(device_of(device)).allocator();
}

void require(auto* argument, const char* name) {
  if (argument == nullptr) throw InvalidArgument(std::string("the argument ") + name + " is null");
}

struct PushedLabel {
  Label label;
  PushedLabel* outer;
};

thread_local PushedLabel* last_pushed = nullptr;

[[noreturn]] void refuse_pointer() {
  throw InvalidArgument("the pointer is not the start of a live block from quarry_allocate");
}

}  // namespace

extern "C" {

QUARRY_API const char* quarry_last_error() { return last_error().get(); }

QUARRY_API quarry_status quarry_allocate(int device, size_t bytes, cudaStream_t stream,
                                         void** pointer) {
  return status_of_call([&] {
    require(pointer, "pointer");
    *pointer = detail::allocate_raw(detail::framework_binding(device_of(device)), bytes,
                                    default_alignment, stream);
  });
}

QUARRY_API quarry_status quarry_free(void* pointer, cudaStream_t stream) {
  return status_of_call([&] {
    if (!free_raw(pointer, stream)) refuse_pointer();
  });
}

QUARRY_API quarry_status quarry_use_on(void* pointer, cudaStream_t stream) {
  return status_of_call([&] {
    if (pointer == nullptr) return;
    const std::optional<RawBlock> block = find_raw(pointer);
    if (!block) refuse_pointer();
    const Device device = detail::device_of_stream(block->allocator->device(), stream);
    block->allocator->use_on(pointer, Stream::borrow(device, stream));
  });
}

QUARRY_API quarry_status quarry_set_allocator(int device, const char* spec) {
  return status_of_call([&] {
    require(spec, "spec");
    Context::for_device(device_of(device)).set_allocator(spec);
  });
}

QUARRY_API quarry_status quarry_get_allocator(int device, const char** spec) {
  return status_of_call([&] {
    require(spec, "spec");
    static constinit detail::Lazy<ThreadText> lazy_copy;
    const ThreadText& copy = lazy_copy.get();
    copy.set(allocator_of(device)->spec().c_str());
    *spec = copy.get();
  });
}

QUARRY_API quarry_status quarry_get_stats(int device, quarry_stats* stats) {
  return status_of_call([&] {
    require(stats, "stats");
    const Stats now = allocator_of(device)->stats();
    *stats = {.live_bytes = now.live_bytes,
              .reserved_bytes = now.reserved_bytes,
              .peak_live_bytes = now.peak_live_bytes,
              .peak_reserved_bytes = now.peak_reserved_bytes,
              .allocations = now.allocations,
              .deallocations = now.deallocations,
              .moved_bytes = now.moved_bytes};
  });
}

QUARRY_API quarry_status quarry_reset_peaks(int device) {
  return status_of_call([&] { allocator_of(device)->reset_peaks(); });
}

QUARRY_API quarry_status quarry_push_label(const char* name) {
  return status_of_call([&] {
    require(name, "name");
    last_pushed = new PushedLabel{Label(name), last_pushed};
  });
}

QUARRY_API quarry_status quarry_pop_label() {
  return status_of_call([&] {
    if (last_pushed == nullptr) throw InvalidArgument("this thread has no label to pop");
    delete std::exchange(last_pushed, last_pushed->outer);
  });
}

QUARRY_API quarry_status quarry_visit_holders(int device, quarry_holder_visitor visit, void* data) {
  return status_of_call([&] {
    require(visit, "visit");
    for (const Holder& each : allocator_of(device)->holders()) {
      visit(data, each.label.c_str(), each.live_bytes, each.live_blocks, each.bytes_at_peak);
    }
  });
}

QUARRY_API quarry_status quarry_trim(int device) {
  return status_of_call([&] {
    const std::shared_ptr<Allocator> present = allocator_of(device);
    present->trim();
    detail::trim_foreign_allocator(present->device());
    for (const auto& other : detail::framework_allocators()) {
      if (other != present && other->device() == present->device()) other->trim();
    }
  });
}

}  // extern "C"
}  // namespace quarry
