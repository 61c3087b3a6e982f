#include <atomic>
#include <mutex>

#include <quarry/context.hpp>
#include <quarry/error.hpp>
#include <quarry/strategy.hpp>

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "support/biased_lock.hpp"
#include "support/log.hpp"

namespace quarry {
namespace {

using detail::AllocatorCore;
using detail::Binding;

void trim_if_unused(const std::shared_ptr<Allocator>& allocator) noexcept {
  const AllocatorCore& core = AllocatorCore::of(*allocator);
  if (core.contexts != 0 || !core.strategy.can_trim()) return;
  detail::attempt("trim an allocator that no context uses", [&] { allocator->trim(); });
}

/// Trims its allocator when its last buffer is freed, if no context uses that allocator any more.
struct alignas(detail::thread_spacing) TrimmingBinding : Binding {
  TrimmingBinding(std::shared_ptr<Allocator> allocator, const Stream& stream) noexcept
      : Binding{std::move(allocator), stream} {}
  ~TrimmingBinding() { trim_if_unused(allocator); }

  TrimmingBinding(const TrimmingBinding&) = delete;
  TrimmingBinding& operator=(const TrimmingBinding&) = delete;
};

}  // namespace

class alignas(detail::thread_spacing) Context::State {
 public:
  explicit State(Stream stream) : stream_(std::move(stream)) {
    bind(default_allocator(stream_.device()));
  }

  ~State() { unbind(std::move(binding_)); }

  [[nodiscard]] const Stream& stream() const noexcept { return stream_; }

  [[nodiscard]] std::shared_ptr<const Binding> binding() {
    // In a forked child the lock may be held for ever, by a thread that only the parent has.
    if (detail::forked.load(std::memory_order_relaxed) && !stream_.device().is_host())
        [[unlikely]] {
      detail::require_no_fork();
    }
    const detail::BiasedLock::Guard guard(lock_);
    return binding_;
  }

  /// The binding, but first replaces an allocator that a device reset has ended.
  [[nodiscard]] std::shared_ptr<const Binding> live_binding() {
    std::shared_ptr<const Binding> current = binding();
    if (AllocatorCore::of(*current->allocator).strategy.epoch().alive()) return current;
    std::ignore = detail::live_epoch(stream_);  // Only a default stream outlasts a reset.
    const std::string& spec = current->allocator->spec();
    bind(spec == "custom" || !has_own_allocator_ ? default_allocator(stream_.device())
                                                 : make_allocator(stream_.device(), spec));
    return binding();
  }

  void choose(std::shared_ptr<Allocator> allocator) {
    bind(std::move(allocator));
    has_own_allocator_ = true;
  }

  /// SplitMix64, so that neighbouring seeds have nothing in common.
  [[nodiscard]] std::uint64_t next_seed() noexcept {
    std::uint64_t seed = ++seeds_drawn_ * 0x9E3779B97F4A7C15U;
    seed = (seed ^ (seed >> 30U)) * 0xBF58476D1CE4E5B9U;
    seed = (seed ^ (seed >> 27U)) * 0x94D049BB133111EBU;
    return seed ^ (seed >> 31U);
  }

 private:
  void bind(std::shared_ptr<Allocator> allocator) {
    std::shared_ptr<const Binding> binding =
        std::make_shared<TrimmingBinding>(std::move(allocator), stream_);
    ++AllocatorCore::of(*binding->allocator).contexts;
    {
      const std::scoped_lock lock(lock_);
      binding_.swap(binding);
    }
    unbind(std::move(binding));
  }

  static void unbind(std::shared_ptr<const Binding> binding) noexcept {
    if (binding == nullptr) return;
    --AllocatorCore::of(*binding->allocator).contexts;
    // With no buffer left, the binding's destructor is about to do the same.
    if (binding.use_count() > 1) trim_if_unused(binding->allocator);
  }

  const Stream stream_;
  detail::BiasedLock lock_;
  std::shared_ptr<const Binding> binding_;
  std::atomic<bool> has_own_allocator_{false};
  std::atomic<std::uint64_t> seeds_drawn_{0};
};

Context Context::create(Device device) {
  return Context(std::make_shared<State>(Stream::create(device)));
}

Context Context::create(Device device, StreamRef stream) {
  return Context(std::make_shared<State>(Stream::borrow(device, stream)));
}

Context Context::for_device(Device device) {
  const Stream stream = Stream::legacy(device);
  const auto known = [&] { return detail::LockedRegistry()->on(device).standard_context.get(); };
  if (const Context* context = known()) return *context;
  const auto lock = detail::lock_for_creation();
  if (const Context* context = known()) return *context;
  const auto context = std::make_shared<const Context>(create(device, stream));
  detail::LockedRegistry()->on(device).standard_context = context;
  return *context;
}

const Stream& Context::stream() const noexcept { return state_->stream(); }

std::shared_ptr<Allocator> Context::allocator() const { return state_->live_binding()->allocator; }

void Context::set_allocator(std::shared_ptr<Allocator> allocator) const {
  if (allocator == nullptr) throw InvalidArgument("a context's allocator cannot be null");
  if (allocator->device() != device()) {
    throw InvalidArgument("an allocator of " + allocator->device().to_string() +
                          " cannot serve a context of " + device().to_string());
  }
  AllocatorCore::of(*allocator).strategy.epoch().require("allocator");
  state_->choose(std::move(allocator));
}

void Context::set_allocator(std::string_view spec) const {
  state_->choose(make_allocator(device(), spec));
}

detail::Block Context::allocate_block(std::size_t count, std::size_t element_bytes,
                                      std::size_t alignment) const {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, element_bytes, &bytes)) {
    throw InvalidArgument("the size of " + std::to_string(count) + " elements of " +
                          std::to_string(element_bytes) + " bytes overflows");
  }
  const auto from = [&](std::shared_ptr<const Binding> binding) -> detail::Block {
    void* pointer =
        AllocatorCore::of(*binding->allocator).requests.allocate(bytes, binding->stream, alignment);
    return {pointer, std::move(binding)};
  };
  try {
    return from(state_->binding());
  } catch (const DeviceLost&) {
    return from(state_->live_binding());
  }
}

std::uint64_t Context::next_seed() const noexcept { return state_->next_seed(); }

}  // namespace quarry
