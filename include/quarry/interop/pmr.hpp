#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>

#include <quarry/context.hpp>
#include <quarry/strategy.hpp>

namespace quarry {

/// Page-locked host memory for `std::pmr` containers, from a `pinned` allocator of its own.
///
/// Frees are ordered on the context's stream, so a container may be destroyed while a copy queued
/// there is still reading it. With a context of the host device, it is ordinary pooled memory.
class PinnedResource final : public std::pmr::memory_resource {
 public:
  /// It must outlive its containers, as any `std::pmr` resource must.
  explicit PinnedResource(const Context& context)
      : allocator_(
            make_allocator(context.device(), context.device().is_host() ? "pool" : "pinned")),
        stream_(context.stream()) {}

  /// The allocator, for its statistics, its limit and `trim`.
  [[nodiscard]] const std::shared_ptr<Allocator>& allocator() const noexcept { return allocator_; }

 private:
  // A resource never returns null, even for zero bytes.
  static std::size_t at_least_one(std::size_t bytes) noexcept {
    return std::max<std::size_t>(bytes, 1);
  }

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return allocator_->allocate(at_least_one(bytes), stream_, alignment);
  }

  void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override {
    allocator_->deallocate(pointer, at_least_one(bytes), stream_, alignment);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  const std::shared_ptr<Allocator> allocator_;
  const Stream stream_;
};

}  // namespace quarry

#endif
