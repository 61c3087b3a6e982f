#pragma once

#include <pthread.h>

#include <cstdlib>
#include <cstring>

#include <quarry/quarry.h>
#include <quarry/error.hpp>

#include "support/lazy.hpp"

namespace quarry::detail {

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

inline const ThreadText& last_error() noexcept {
  static constinit Lazy<ThreadText> text;
  return text.get();
}

inline quarry_status fail(quarry_status status, const char* message) noexcept {
  last_error().set(message);
  return status;
}

/// Runs `call`, and turns an exception into a status and this thread's last error.
template <class Call>
quarry_status status_of_call(const Call& call) noexcept {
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

}  // namespace quarry::detail
