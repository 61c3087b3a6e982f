#pragma once

#include <dlfcn.h>

#include <string>

#include <quarry/error.hpp>

namespace quarry::detail {

/// A function of a shared library that Quarry does not link. The library is loaded for good. Throws
/// `Unsupported`, with the loader's reason, if either is missing.
template <class Function>
[[nodiscard]] Function* library_function(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_LAZY);
  void* function = loaded != nullptr ? dlsym(loaded, name) : nullptr;
  if (function != nullptr) return reinterpret_cast<Function*>(function);
  const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe): each thread has its own.
  throw Unsupported(std::string("cannot load ") + name + ": " +
                    (reason != nullptr ? reason : library));
}

}  // namespace quarry::detail
