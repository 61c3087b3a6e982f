#include <algorithm>
#include <cstdlib>

#include <quarry/error.hpp>
#include <quarry/strategy.hpp>

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "strategies/builtin.hpp"
#include "support/text.hpp"

namespace quarry {
namespace {

template <class Named>
std::string names_of(const std::vector<Named>& items) {
  std::string names;
  for (const Named& item : items) names.append(names.empty() ? "" : ", ").append(item.name);
  return names;
}

Strategy strategy_for(const Spec& spec) {
  const std::vector<Strategy> known = strategies();
  const auto strategy = std::ranges::find(known, spec.name(), &Strategy::name);
  if (strategy == known.end()) {
    throw InvalidArgument("unknown allocator strategy " + detail::in_quotes(spec.name()) +
                          "; there are " + names_of(known));
  }
  std::vector<Option> options = common_options();
  options.insert(options.end(), strategy->options.begin(), strategy->options.end());
  for (const auto& [key, value] : spec.options()) {
    if (std::ranges::find(options, key, &Option::name) != options.end()) continue;
    throw InvalidArgument("unknown option " + detail::in_quotes(key) + " in " +
                          detail::in_quotes(spec.to_string()) + "; " + spec.name() + " takes " +
                          names_of(options));
  }
  return *strategy;
}

std::shared_ptr<Allocator> make_default(Device device) {
  const char* chosen = std::getenv("QUARRY_ALLOCATOR");  // NOLINT(concurrency-mt-unsafe)
  if (device.is_host() || chosen == nullptr || detail::trimmed(chosen).empty()) {
    return make_allocator(device, detail::best_spec_for(device));
  }
  try {
    return make_allocator(device, chosen);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(std::string("QUARRY_ALLOCATOR: ") + error.what());
  }
}

}  // namespace

void register_strategy(Strategy strategy) {
  const auto normalise = [](std::string& name) {
    if (name.find(':') != std::string::npos) {
      throw InvalidArgument("the name " + detail::in_quotes(name) + " has a colon");
    }
    name = Spec(name).name();
  };
  normalise(strategy.name);
  for (Option& option : strategy.options) normalise(option.name);
  if (!strategy.make) throw InvalidArgument("the strategy " + strategy.name + " has no factory");

  const auto lock = detail::lock_for_creation();
  if (std::ranges::count(strategies(), strategy.name, &Strategy::name) != 0) {
    throw InvalidArgument("there is already a strategy named " + strategy.name);
  }
  detail::LockedRegistry()->user_strategies.push_back(std::move(strategy));
}

std::vector<Strategy> strategies() {
  std::vector<Strategy> all{detail::direct_strategy(), detail::caching_strategy(),
                            detail::async_strategy(),  detail::pool_strategy(),
                            detail::pinned_strategy(), detail::managed_strategy()};
  const detail::LockedRegistry registry;
  all.insert(all.end(), registry->user_strategies.begin(), registry->user_strategies.end());
  return all;
}

std::vector<Option> common_options() {
  return {
      {"limit", "the most memory to reserve, as a SIZE"},
      {"check", "report double frees, foreign pointers, wrong sizes, overruns and leaks"},
      {"poison", "fill each new block with 0xFF bytes"},
      {"trace", "write every request to this FILE in RMM's log format; %p is the process ID"},
  };
}

std::shared_ptr<Allocator> make_allocator(Device device, std::string_view spec) {
  const Spec parsed(spec);
  std::shared_ptr<Allocator> allocator = strategy_for(parsed).make(device, parsed);
  if (allocator == nullptr || allocator->device() != device) {
    throw InvalidArgument("the strategy " + parsed.name() + " made no allocator for " +
                          device.to_string());
  }
  detail::AllocatorCore::of(*allocator).configure(parsed);
  return allocator;
}

std::shared_ptr<Allocator> default_allocator(Device device) {
  const detail::Epoch epoch = detail::Epoch::current(device);
  const auto known = [&]() -> std::shared_ptr<Allocator> {
    const auto allocator = detail::LockedRegistry()->on(device).default_allocator.lock();
    if (allocator == nullptr) return nullptr;
    return detail::AllocatorCore::of(*allocator).strategy.epoch() == epoch ? allocator : nullptr;
  };
  if (auto allocator = known()) return allocator;
  const auto lock = detail::lock_for_creation();
  if (auto allocator = known()) return allocator;
  auto allocator = make_default(device);
  detail::LockedRegistry()->on(device).default_allocator = allocator;
  return allocator;
}

}  // namespace quarry
