#include <algorithm>
#include <charconv>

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
                          names_of(options) + detail::comma_hint(key));
  }
  return *strategy;
}

/// `spec` with a limit or an initial size that is given in percent turned into bytes.
Spec with_percentages_of(Device device, const Spec& spec) {
  std::string text = spec.name() + ':';
  for (auto [key, value] : spec.options()) {
    if (key == "limit" && value.starts_with("0.") &&
        value.find_last_of("0123456789") == value.size() - 1) {
      throw InvalidArgument("the option " + key + ": " + detail::in_quotes(value) +
                            " has no unit; write a share of the device in percent, such as 80%");
    }
    if ((key == "limit" || key == "initial") && value.ends_with('%')) {
      const std::string_view number = detail::trimmed({value.data(), value.size() - 1});
      double percent = 0;
      const auto [end, error] =
          std::from_chars(number.begin(), number.end(), percent, std::chars_format::fixed);
      if (error != std::errc() || end != number.end() || !(percent >= 0 && percent <= 100)) {
        throw InvalidArgument("the option " + key + ": " + detail::in_quotes(value) +
                              " is not a percentage from 0 to 100");
      }
      const auto total = static_cast<double>(device.memory().total_bytes);
      value = std::to_string(static_cast<std::size_t>(total * percent / 100));
    }
    text.append(key).append("=").append(value).append(",");
  }
  return Spec(text);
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
      {"limit", "the most memory to reserve, as a SIZE or as a share of the device, such as 80%"},
      {"check", "report double frees, foreign pointers, wrong sizes, overruns and leaks"},
      {"poison", "fill each new block with 0xFF bytes"},
      {"trace", "write every request to this FILE in RMM's log format; %p is the process ID"},
  };
}

std::shared_ptr<Allocator> make_allocator(Device device, std::string_view spec) {
  const Spec parsed(spec);
  std::shared_ptr<Allocator> allocator =
      strategy_for(parsed).make(device, with_percentages_of(device, parsed));
  if (allocator == nullptr || allocator->device() != device) {
    throw InvalidArgument("the strategy " + parsed.name() + " made no allocator for " +
                          device.to_string());
  }
  detail::AllocatorCore& core = detail::AllocatorCore::of(*allocator);
  core.configure(parsed, with_percentages_of(core.strategy.memory_device(), parsed).size("limit"));
  return allocator;
}

}  // namespace quarry
