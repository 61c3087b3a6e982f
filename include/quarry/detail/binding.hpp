#pragma once

#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/stream.hpp>

namespace quarry::detail {

/// A context's allocator and stream from one swap to the next. Buffers share the binding and not
/// the allocator, so that threads with a context each do not share a reference count.
struct Binding {
  std::shared_ptr<Allocator> allocator;
  Stream stream;
};

/// Memory, and the binding it must go back to.
struct Block {
  void* pointer = nullptr;
  std::shared_ptr<const Binding> binding;
};

}  // namespace quarry::detail
