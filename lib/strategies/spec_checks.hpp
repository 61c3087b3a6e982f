#pragma once

// Whether a well-formed spec makes sense. Each function throws `InvalidArgument` if it does not.

#include <quarry/strategy.hpp>

namespace quarry::detail {

/// The strategy that `spec` names.
[[nodiscard]] Strategy strategy_for(const Spec& spec);

/// Checks the names of the options, and those values that need no device.
void check_options(const Spec& spec, const Strategy& strategy);

/// Checks that the limit of `spec`, which has no percentages, leaves room for a block on `device`.
void check_limit(const Spec& spec, Device device);

/// `spec` with a limit or an initial size that is given in percent turned into bytes.
[[nodiscard]] Spec with_percentages_of(Device device, const Spec& spec);

}  // namespace quarry::detail
