#pragma once

// A job is one run of a program, with all its processes. Its *root* is the process that started the
// others: the oldest ancestor that was given the same `QUARRY_ALLOCATOR`, or that launched ranks.
// An interactive shell is never part of one.

#include <string>
#include <string_view>

namespace quarry::detail {

/// A name for this process's job, which no other run has. It is letters, digits, '-' and '/'.
[[nodiscard]] std::string this_job();

/// Whether `job`, a name from `this_job`, is an earlier run: its root has ended, and was not
/// started by this job's root. Any other text counts as an earlier run too.
[[nodiscard]] bool is_earlier_run(std::string_view job);

/// Whether one script or program started both `job` and this one. The two may then be steps of one
/// piece of work, or else a run and its repetition.
[[nodiscard]] bool has_same_starter(std::string_view job);

}  // namespace quarry::detail
