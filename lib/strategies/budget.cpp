#include <memory>
#include <utility>

#include <quarry/error.hpp>
#include <quarry/strategy.hpp>

#include "requests/allocator_access.hpp"
#include "requests/allocator_core.hpp"

namespace quarry {
namespace detail {
namespace {

/// Passes each request on to its parent's core, which need not check the stream a second time. Its
/// own core's `LiveCounter` keeps the limit.
class Budget final : public BuiltinAllocator {
 public:
  Budget(std::shared_ptr<Allocator> parent, AllocatorCore& core)
      : BuiltinAllocator(parent->device(), Accounting::manual,
                         {.guards_itself = true,
                          .host_visible = core.strategy.traits().host_visible,
                          .queues_only_waits = core.strategy.traits().queues_only_waits &&
                                               !core.debug.touches_blocks(),
                          .aligns_for_textures = true,
                          .parent = &core}),
        parent_(std::move(parent)),
        parent_core_(core) {
    ++parent_core_.contexts;
    ++parent_core_.budgets;
  }

  ~Budget() override {
    --parent_core_.budgets;
    if (--parent_core_.contexts == 0) parent_core_.flush();
  }

  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

 private:
  // A default stream means more to the parent than that it is running.
  static RequestPath::Checked checked(const StreamRef& stream) noexcept {
    return RequestPath::Checked{stream.get() != CU_STREAM_LEGACY &&
                                stream.get() != CU_STREAM_PER_THREAD};
  }

  /// When the parent has done all that it can, the budget's own means are the last resort.
  template <class Ask>
  [[gnu::always_inline]] void* from_parent(std::size_t bytes, const Ask& ask) {
    while (true) {
      try {
        return ask();
      } catch (const OutOfMemory&) {
        Recovery& recovery = AllocatorCore::of(*this).recovery;
        if (!recovery.take_back_freed_blocks() && !recovery.ask_handler(bytes)) throw;
      }
    }
  }

  [[gnu::always_inline]] void* take(std::size_t bytes, const StreamRef& stream,
                                    std::size_t alignment) {
    return from_parent(bytes, [&] {
      return parent_core_.requests.allocate(bytes, stream, alignment, checked(stream));
    });
  }

  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    return take(bytes, stream, default_alignment);
  }

  void* allocate_for_texture(std::size_t bytes, StreamRef stream) override {
    return take(bytes, stream, texture_alignment);
  }

  void* allocate_shareable(std::size_t bytes, StreamRef stream) override {
    return from_parent(bytes, [&] {
      return parent_core_.requests.allocate_shareable(bytes, stream, default_alignment);
    });
  }

  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override {
    parent_core_.requests.deallocate(pointer, bytes, stream, checked(stream));
  }

  void free_after_reset(StrategyBlock block) noexcept override {
    parent_->deallocate(block.pointer, block.bytes, cudaStreamLegacy);
  }

  InPlace when_to_resize(StrategyBlock block) override {
    return parent_core_.requests.when_to_resize(block);
  }

  void* resize(StrategyBlock block, std::size_t bytes, const Stream& stream) override {
    return from_parent(bytes, [&] { return parent_core_.requests.resize(block, bytes, stream); });
  }

  BlockChunks chunks_under(StrategyBlock bytes) override {
    return detail::chunks_under(*parent_, bytes);
  }

  void do_enable_peer_access(Device peer) override { parent_->enable_peer_access(peer); }

  void do_complete_stats(Stats& stats) const override {
    stats.reserved_bytes = stats.live_bytes;
    stats.peak_reserved_bytes = stats.peak_live_bytes;
  }

  const std::shared_ptr<Allocator> parent_;
  AllocatorCore& parent_core_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Allocator> make_budget(std::shared_ptr<Allocator> parent, std::size_t limit) {
  if (parent == nullptr) throw InvalidArgument("a budget's parent cannot be null");
  detail::AllocatorCore& core = detail::AllocatorCore::of(*parent);
  core.strategy.epoch().require("allocator");
  auto budget = detail::make_builtin<detail::Budget>(std::move(parent), core);
  detail::AllocatorCore::of(*budget).spec = "budget";
  budget->set_limit(limit);
  return budget;
}

}  // namespace quarry
