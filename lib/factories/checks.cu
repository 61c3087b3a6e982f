#include <cmath>
#include <cstdint>
#include <sstream>
#include <string_view>

#include <quarry/error.hpp>

#include "factories/numbers.cuh"

namespace quarry::detail {
namespace {

/// Two parameters under the names that the user knows them by.
template <class T>
struct NamedPair {
  void require(bool condition, std::string_view rule) const {
    if (condition) return;
    std::ostringstream message;
    message << rule << ", but " << first_name << " is " << first << " and " << second_name << " is "
            << second;
    throw InvalidArgument(message.str());
  }

  std::string_view first_name;
  T first;
  std::string_view second_name;
  T second;
};

NamedPair<double> finite_reals(const Operands& operands, std::string_view first_name,
                               std::string_view second_name) {
  NamedPair<double> named{};
  visit_real(operands, [&]<class T>(T first, T second) {
    named = {first_name, static_cast<ComputeType<T>>(first), second_name,
             static_cast<ComputeType<T>>(second)};
  });
  named.require(std::isfinite(named.first) && std::isfinite(named.second),
                "a factory's parameters must be finite, not NaN or infinite");
  return named;
}

constexpr std::string_view reversed = "the bounds are reversed: min must not exceed max";

template <class Integer>
void check_integer_bounds(const Operands& bounds) {
  const NamedPair<Integer> named{"min", static_cast<Integer>(bounds.first), "max",
                                 static_cast<Integer>(bounds.second)};
  named.require(named.first <= named.second, reversed);
}

}  // namespace

void check_progression(const Operands& first_and_step) {
  if (!is_integer(first_and_step)) finite_reals(first_and_step, "first", "step");
}

void check_bounds(const Operands& min_and_max) {
  if (min_and_max.kind == NumberKind::signed_integer) {
    check_integer_bounds<std::int64_t>(min_and_max);
  } else if (min_and_max.kind == NumberKind::unsigned_integer) {
    check_integer_bounds<std::uint64_t>(min_and_max);
  } else {
    const NamedPair<double> named = finite_reals(min_and_max, "min", "max");
    named.require(named.first <= named.second, reversed);
    named.require(named.first != named.second, "the range [min, max) must not be empty");
  }
}

void check_moments(const Operands& mean_and_stddev) {
  const NamedPair<double> named = finite_reals(mean_and_stddev, "mean", "stddev");
  named.require(named.second >= 0, "a standard deviation must not be negative");
}

}  // namespace quarry::detail
