// A user's strategy. It is linked into the tests, and is the library for `quarry --load` too.

#include <atomic>
#include <cstddef>
#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/strategy.hpp>

namespace {

/// Takes its blocks from `direct`, and reports the number of trims as `moved_bytes`.
class Users final : public quarry::Allocator {
 public:
  explicit Users(quarry::Device device) : Allocator(device) {}
  Users(quarry::Device device, bool manual)
      : Allocator(device, manual ? Accounting::manual : Accounting::per_block), manual_(manual) {}

 private:
  void* do_allocate(std::size_t bytes, quarry::StreamRef stream) override {
    void* block = upstream_->allocate(bytes, stream);
    if (!manual_ || try_reserve(bytes)) return block;
    upstream_->deallocate(block, bytes, stream);
    return nullptr;
  }
  void do_deallocate(void* block, std::size_t bytes, quarry::StreamRef stream) noexcept override {
    upstream_->deallocate(block, bytes, stream);
    if (manual_) unreserve(bytes);
  }
  void do_trim() override { ++trims_; }
  void do_enable_peer_access(quarry::Device peer) override {
    Allocator::do_enable_peer_access(peer);
  }
  void do_complete_stats(quarry::Stats& stats) const override { stats.moved_bytes = trims_; }

  std::shared_ptr<Allocator> upstream_ = quarry::make_allocator(device(), "direct");
  bool manual_ = false;
  std::atomic<unsigned> trims_ = 0;
};

[[maybe_unused]] const bool registered = [] {
  const quarry::Strategy::Factory make = [](quarry::Device device, const quarry::Spec& spec) {
    const auto manual = spec.flag("manual");
    return manual ? std::make_shared<Users>(device, *manual) : std::make_shared<Users>(device);
  };
  quarry::register_strategy({.name = "users-own",
                             .summary = "a user's strategy",
                             .options = {{.name = "manual", .help = "count its own memory"}},
                             .make = make});
  return true;
}();

}  // namespace
