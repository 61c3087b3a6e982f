#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include <quarry/detail/binding.hpp>

namespace quarry::detail {

class RequestPath;

/// What the process's index holds for a block that is freed by its pointer alone.
struct RawRecord {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::shared_ptr<const Binding> binding{};
  RequestPath* requests = nullptr;    ///< Those of the binding's allocator.
  std::optional<StreamRef> stream{};  ///< Empty if the block is for every stream.
  std::shared_ptr<const void> keeps_stream_open{};
  std::size_t tensor_bytes = 0;         ///< What PyTorch asked for; 0 if it is not PyTorch's block.
  std::shared_ptr<void> stack_trace{};  ///< For PyTorch's memory history.

  [[nodiscard]] Device device() const noexcept { return binding->stream.device(); }
};

}  // namespace quarry::detail
