#pragma once

#include <atomic>
#include <string>

#include <quarry/allocator.hpp>
#include <quarry/spec.hpp>

#include "core/request_path.hpp"

namespace quarry::detail {

/// The parts that every allocator has around its strategy. A strategy does not see them: see
/// `BuiltinAllocator`.
struct AllocatorCore {
  AllocatorCore(Allocator& allocator, Device device, bool counts_blocks);
  ~AllocatorCore();

  static AllocatorCore& of(Allocator& allocator) noexcept { return *allocator.core_; }

  /// Applies the options that every strategy takes, before the first request.
  void configure(const Spec& options);

  /// Lets `all_allocators` find it. A second call does nothing.
  void add_to_registry();

  Budget budget;
  StrategyCalls strategy;
  LiveCounter live;
  BlockTable blocks;
  GraphBlocks graph_blocks;
  DebugOptions debug;
  DeferredFrees deferred_frees{strategy, graph_blocks, debug};
  Recovery recovery{strategy, budget, live};
  alignas(thread_spacing) RequestPath requests{
      {strategy, live, blocks, graph_blocks, deferred_frees, recovery, debug}};

  alignas(thread_spacing) std::string spec = "custom";
  std::atomic<bool> in_registry{false};
  std::atomic<bool> serves_frameworks{false};  ///< Whether C, PyTorch or CuPy has used it.
  std::atomic<std::size_t> contexts{0};        ///< How many contexts allocate from it.
};

}  // namespace quarry::detail
