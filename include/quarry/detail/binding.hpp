#pragma once

#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/stream.hpp>

namespace quarry {
class Context;
}

namespace quarry::detail {

/// A context's stream and allocator; `set_allocator` makes a new pair. Buffers hold this and not
/// the allocator, so that threads with a context each do not contend for one reference count.
struct Binding {
  std::shared_ptr<Allocator> allocator;
  Stream stream;
  bool is_shareable = false;  ///< Whether its blocks are as from `Context::allocate_shareable`.
};

/// The present binding of `context`, once an allocator that a reset has ended is replaced.
[[nodiscard]] std::shared_ptr<const Binding> binding_of(const Context& context);

/// `Context::for_device`, without counting a reference. It lasts as long as the process.
[[nodiscard]] const Context& standard_context(Device device);

/// Memory, and the binding it must go back to.
struct Block {
  void* pointer = nullptr;
  std::shared_ptr<const Binding> binding;
};

}  // namespace quarry::detail
