#pragma once

#include <memory>
#include <string>

#include <quarry/context.hpp>
#include <quarry/error.hpp>

namespace quarry::detail {

/// A GPU context's stream and present allocator, for an adaptor that must free to the allocator it
/// took from. It has no move, since containers go on using an allocator that they have moved from.
struct GpuSource {
  /// `user` names the adaptor, in the error for the host device.
  GpuSource(const Context& context, const char* user)
      : allocator(context.allocator()), stream(context.stream()) {
    if (context.device().is_host()) {
      throw InvalidArgument(std::string(user) +
                            " needs a context of a GPU, not of the host device");
    }
  }

  GpuSource(const GpuSource&) noexcept = default;
  GpuSource& operator=(const GpuSource&) noexcept = default;
  ~GpuSource() = default;

  friend bool operator==(const GpuSource& a, const GpuSource& b) noexcept {
    return a.allocator == b.allocator && a.stream.get() == b.stream.get();
  }

  std::shared_ptr<Allocator> allocator;
  Stream stream;
};

}  // namespace quarry::detail
