// A user's strategy. It is linked into the tests, and is the library for `quarry --load` too.

#include <cstddef>
#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/strategy.hpp>

namespace {

/// Takes its blocks from `direct`, and leaves the counting to the base class.
class Users : public quarry::Allocator {
 public:
  explicit Users(quarry::Device device) : Allocator(device) {}

 protected:
  Users(quarry::Device device, Accounting accounting) : Allocator(device, accounting) {}

  void* do_allocate(std::size_t bytes, quarry::StreamRef stream) override {
    return upstream_->allocate(bytes, stream);
  }
  void do_deallocate(void* block, std::size_t bytes, quarry::StreamRef stream) noexcept override {
    upstream_->deallocate(block, bytes, stream);
  }
  void do_trim() override { upstream_->trim(); }
  void do_enable_peer_access(quarry::Device peer) override { upstream_->enable_peer_access(peer); }

 private:
  std::shared_ptr<quarry::Allocator> upstream_ = quarry::make_allocator(device(), "direct");
};

/// Counts its reserved bytes itself, as a strategy with a cache does.
class CountedUsers final : public Users {
 public:
  explicit CountedUsers(quarry::Device device) : Users(device, Accounting::manual) {}

 private:
  void* do_allocate(std::size_t bytes, quarry::StreamRef stream) override {
    void* block = Users::do_allocate(bytes, stream);
    if (try_reserve(bytes)) return block;
    Users::do_deallocate(block, bytes, stream);
    return nullptr;
  }
  void do_deallocate(void* block, std::size_t bytes, quarry::StreamRef stream) noexcept override {
    Users::do_deallocate(block, bytes, stream);
    unreserve(bytes);
  }
};

[[maybe_unused]] const bool registered = [] {
  quarry::register_strategy(
      {.name = "users-own", .make = [](quarry::Device device, const quarry::Spec&) {
         return std::make_shared<Users>(device);
       }});
  quarry::register_strategy(
      {.name = "users-counted", .make = [](quarry::Device device, const quarry::Spec&) {
         return std::make_shared<CountedUsers>(device);
       }});
  return true;
}();

}  // namespace
