#pragma once

#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/stream.hpp>

namespace quarry::detail {

/// A context's stream and allocator; `set_allocator` makes a new pair. Buffers hold this and not
/// the allocator, so that threads with a context each do not contend for one reference count.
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
