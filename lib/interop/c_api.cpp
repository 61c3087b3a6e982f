#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include <quarry/quarry.h>
#include <quarry/context.hpp>
#include <quarry/detail/frameworks.hpp>
#include <quarry/diagnostics.hpp>
#include <quarry/error.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "core/registry.hpp"

namespace quarry {
namespace {

/// A string that each thread has its own of.
///
/// A `thread_local` string would be gone before the exit handlers run. An array would not fit in
/// the little static thread-local storage that a library gets when it is loaded by `dlopen`.
class ThreadText {
 public:
  ThreadText() noexcept { pthread_key_create(&key_, std::free); }

  /// Leaves it empty if there is no memory.
  void set(const char* text) const noexcept {
    void* const old = pthread_getspecific(key_);
    pthread_setspecific(key_, strdup(text));
    std::free(old);
  }

  [[nodiscard]] const char* get() const noexcept {
    const void* text = pthread_getspecific(key_);
    return text != nullptr ? static_cast<const char*>(text) : "";
  }

 private:
  pthread_key_t key_{};
};

const ThreadText& last_error() noexcept {
  static const ThreadText text;
  return text;
}

quarry_status fail(quarry_status status, const char* message) noexcept {
  last_error().set(message);
  return status;
}

template <class Call>
quarry_status status_of(const Call& call) noexcept {
  try {
    call();
    return QUARRY_SUCCESS;
  } catch (const std::bad_alloc& error) {
    return fail(QUARRY_OUT_OF_MEMORY, error.what());
  } catch (const InvalidArgument& error) {
    return fail(QUARRY_INVALID_ARGUMENT, error.what());
  } catch (const Unsupported& error) {
    return fail(QUARRY_UNSUPPORTED, error.what());
  } catch (const DeviceLost& error) {
    return fail(QUARRY_DEVICE_LOST, error.what());
  } catch (const CudaError& error) {
    return fail(QUARRY_CUDA_ERROR, error.what());
  } catch (const std::exception& error) {
    return fail(QUARRY_ERROR, error.what());
  } catch (...) {
    return fail(QUARRY_ERROR, "a strategy threw something that is not a std::exception");
  }
}

Device device_of(int device) {
  if (device == QUARRY_CURRENT_GPU) return Device::current();
  if (device == QUARRY_HOST) return Device::host();
  if (device < 0) throw InvalidArgument("there is no device " + std::to_string(device));
  return device;
}

std::shared_ptr<Allocator> allocator_of(int device) {
  return Context::for_device(device_of(device)).allocator();
}

void require(const void* argument, const char* name) {
  if (argument == nullptr) throw InvalidArgument(std::string("the argument ") + name + " is null");
}

struct PushedLabel {
  Label label;
  PushedLabel* outer;
};

thread_local PushedLabel* innermost_label = nullptr;

[[noreturn]] void refuse_pointer() {
  throw InvalidArgument("the pointer is not the start of a live block from quarry_allocate");
}

}  // namespace

extern "C" {

QUARRY_API const char* quarry_last_error() { return last_error().get(); }

QUARRY_API quarry_status quarry_allocate(int device, size_t bytes, cudaStream_t stream,
                                         void** pointer) {
  return status_of([&] {
    require(pointer, "pointer");
    *pointer = detail::allocate_raw(detail::framework_binding(device_of(device)), bytes,
                                    default_alignment, stream);
  });
}

QUARRY_API quarry_status quarry_free(void* pointer, cudaStream_t stream) {
  return status_of([&] {
    if (!free_raw(pointer, stream)) refuse_pointer();
  });
}

QUARRY_API quarry_status quarry_use_on(void* pointer, cudaStream_t stream) {
  return status_of([&] {
    if (pointer == nullptr) return;
    const std::optional<RawBlock> block = find_raw(pointer);
    if (!block) refuse_pointer();
    block->allocator->use_on(pointer, Stream::borrow(block->allocator->device(), stream));
  });
}

QUARRY_API quarry_status quarry_set_allocator(int device, const char* spec) {
  return status_of([&] {
    require(spec, "spec");
    Context::for_device(device_of(device)).set_allocator(spec);
  });
}

QUARRY_API quarry_status quarry_get_allocator(int device, const char** spec) {
  return status_of([&] {
    require(spec, "spec");
    static const ThreadText copy;
    copy.set(allocator_of(device)->spec().c_str());
    *spec = copy.get();
  });
}

QUARRY_API quarry_status quarry_get_stats(int device, quarry_stats* stats) {
  return status_of([&] {
    require(stats, "stats");
    const Stats now = allocator_of(device)->stats();
    *stats = {.live_bytes = now.live_bytes,
              .reserved_bytes = now.reserved_bytes,
              .peak_live_bytes = now.peak_live_bytes,
              .peak_reserved_bytes = now.peak_reserved_bytes,
              .allocations = now.allocations,
              .deallocations = now.deallocations,
              .moved_bytes = now.moved_bytes,
              .spare = {}};
  });
}

QUARRY_API quarry_status quarry_reset_peaks(int device) {
  return status_of([&] { allocator_of(device)->reset_peaks(); });
}

QUARRY_API quarry_status quarry_push_label(const char* name) {
  return status_of([&] {
    require(name, "name");
    innermost_label = new PushedLabel{Label(name), innermost_label};
  });
}

QUARRY_API quarry_status quarry_pop_label() {
  return status_of([&] {
    if (innermost_label == nullptr) throw InvalidArgument("this thread has no label to pop");
    delete std::exchange(innermost_label, innermost_label->outer);
  });
}

QUARRY_API quarry_status quarry_visit_holders(int device, quarry_holder_visitor visit, void* data) {
  return status_of([&] {
    if (visit == nullptr) require(nullptr, "visit");
    for (const Holder& each : allocator_of(device)->holders()) {
      visit(data, each.label.c_str(), each.live_bytes, each.live_blocks, each.bytes_at_peak);
    }
  });
}

QUARRY_API quarry_status quarry_trim(int device) {
  return status_of([&] {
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
