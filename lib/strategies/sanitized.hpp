#pragma once

#include <memory>

#include <quarry/strategy.hpp>

namespace quarry::detail {

/// The option `sanitize`, of the strategies whose blocks compute-sanitizer cannot see by itself.
Option sanitize_option();

/// The value of `sanitize`. If it is not given, whether compute-sanitizer runs this process.
bool wants_sanitizing(Device device, const Spec& spec);

/// A pool that tells compute-sanitizer about each block, and leaves a margin around it.
///
/// It stands in for the strategy that was asked for, because the sanitizer refuses to be told about
/// blocks in virtual memory. That way the ordinary pool's hot path does not pay even a branch.
std::shared_ptr<Allocator> make_sanitized(Device device, std::size_t initial);

}  // namespace quarry::detail
