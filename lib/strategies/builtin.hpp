#pragma once

#include <cstddef>
#include <vector>

#include <quarry/strategy.hpp>

namespace quarry::detail {

Strategy direct_strategy();
Strategy caching_strategy();
Strategy async_strategy();
Strategy pool_strategy();
Strategy pinned_strategy();
Strategy managed_strategy();

/// All of the above.
std::vector<Strategy> builtin_strategies();

/// Throws `Unsupported`, naming what does work on `device`, unless the feature is `present`.
void require_feature(bool present, Device device, const Spec& spec, const char* feature);

/// The spec that suits `device` best.
const char* best_spec_for(Device device);

/// The option `initial`, which the strategies that can reserve ahead share.
Option initial_option();

/// The value of `initial`, or 0 if it is not given. Throws if it is more than the limit.
std::size_t initial_bytes(const Spec& spec);

[[noreturn]] void fail_to_reserve(Device device, std::size_t initial);

}  // namespace quarry::detail
