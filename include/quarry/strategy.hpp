#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <quarry/allocator.hpp>
#include <quarry/detail/export.hpp>
#include <quarry/device.hpp>
#include <quarry/spec.hpp>

namespace quarry {

/// An option that a spec may carry.
struct Option {
  std::string name;  ///< Its key.
  std::string help;  ///< One line on what it does.
};

/// A kind of allocator that a spec can name.
struct Strategy {
  /// Makes an allocator on a device from a spec whose keys have been checked.
  using Factory = std::function<std::shared_ptr<Allocator>(Device, const Spec&)>;

  std::string name;               ///< Letters, digits, '-' and '_'.
  std::string summary{};          ///< One line on what it is.
  std::vector<Option> options{};  ///< The options it takes besides `common_options()`.
  Factory make;                   ///< Makes a new allocator.
};

/// Adds a strategy for the life of the process. Throws `InvalidArgument` if the name is taken.
QUARRY_API void register_strategy(Strategy strategy);

/// Every strategy, built in or registered.
[[nodiscard]] QUARRY_API std::vector<Strategy> strategies();

/// The options that every strategy takes.
[[nodiscard]] QUARRY_API std::vector<Option> common_options();

/// Makes a new allocator from a spec such as "pool:limit=8GiB". Like every allocator, it also takes
/// `check`, `poison` and `trace` from `QUARRY_ALLOCATOR`.
[[nodiscard]] QUARRY_API std::shared_ptr<Allocator> make_allocator(Device device,
                                                                   std::string_view spec);

/// Makes an allocator that takes its memory from `parent`, with statistics of its own and a `limit`
/// on its live bytes. It costs under a microsecond, so each request, query or tenant can have one.
[[nodiscard]] QUARRY_API std::shared_ptr<Allocator> make_budget(std::shared_ptr<Allocator> parent,
                                                                std::size_t limit);

/// The allocator that the device's contexts share until they are given another. On a GPU it
/// follows `QUARRY_ALLOCATOR`. It is made on demand and lasts as long as something holds it. A
/// plain `pool` then leaves up to 128 MiB of its memory to the next one.
[[nodiscard]] QUARRY_API std::shared_ptr<Allocator> default_allocator(Device device);

}  // namespace quarry
