#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <quarry/allocator.hpp>

namespace quarry::test {

/// A user's strategy that is built on another allocator.
class Wrapper final : public Allocator {
 public:
  explicit Wrapper(std::shared_ptr<Allocator> inner)
      : Allocator(inner->device()), inner_(std::move(inner)) {}

 private:
  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    return inner_->allocate(bytes, stream);
  }

  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override {
    inner_->deallocate(pointer, bytes, stream);
  }

  std::shared_ptr<Allocator> inner_;
};

}  // namespace quarry::test
