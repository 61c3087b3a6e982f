#pragma once

#include <vector>

#include "benchmark/section.hpp"

namespace quarry::bench {

/// Runs a contender's sections in a child process, and adds what they find to `results`. If one
/// fails, crashes or hangs, that is recorded, and the rest run in a new process.
///
/// The calling process must not have started CUDA, which does not survive a fork.
void run_isolated(const Contender& contender, const std::vector<Section>& sections,
                  const Conditions& conditions, Results& results);

}  // namespace quarry::bench
