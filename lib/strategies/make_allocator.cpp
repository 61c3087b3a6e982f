#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include <quarry/error.hpp>
#include <quarry/strategy.hpp>

#include "core/supervisor.hpp"
#include "strategies/builtin.hpp"
#include "support/immortal.hpp"
#include "support/text.hpp"

namespace quarry {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Strategy> strategies{detail::direct_strategy(), detail::caching_strategy(),
                                   detail::async_strategy(),  detail::pool_strategy(),
                                   detail::pinned_strategy(), detail::managed_strategy()};
};

struct Defaults {
  std::recursive_mutex mutex;  // A user's strategy may be built on another device's default.
  std::map<int, std::weak_ptr<Allocator>> by_ordinal;
};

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

  auto& registry = detail::immortal<Registry>();
  const std::scoped_lock lock(registry.mutex);
  if (std::ranges::count(registry.strategies, strategy.name, &Strategy::name) != 0) {
    throw InvalidArgument("there is already a strategy named " + strategy.name);
  }
  registry.strategies.push_back(std::move(strategy));
}

std::vector<Strategy> strategies() {
  auto& registry = detail::immortal<Registry>();
  const std::scoped_lock lock(registry.mutex);
  return registry.strategies;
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
  detail::Supervisor::of(*allocator).configure(parsed);
  return allocator;
}

std::shared_ptr<Allocator> default_allocator(Device device) {
  const detail::Epoch epoch = detail::Epoch::current(device);
  auto& defaults = detail::immortal<Defaults>();
  const std::scoped_lock lock(defaults.mutex);
  std::weak_ptr<Allocator>& known = defaults.by_ordinal[device.ordinal()];
  std::shared_ptr<Allocator> allocator = known.lock();
  if (allocator == nullptr || detail::Supervisor::of(*allocator).epoch() != epoch) {
    allocator = make_default(device);
    known = allocator;
  }
  return allocator;
}

}  // namespace quarry
