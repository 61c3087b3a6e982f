// Programs that allocate and free while their kernels run. Each makes the same requests in every
// run, and returns once its work on the GPU has finished.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <quarry/stream.hpp>

#include "command/common/timing.hpp"
#include "command/replay/target.hpp"

namespace quarry::bench {

/// An allocator, and the streams that it knows by number. There are at least `busy_streams`.
struct Busy {
  tools::Target& target;
  const std::vector<Stream>& streams;
};

inline constexpr std::size_t busy_streams = 8;

/// Three streams in turn allocate two blocks as large as `pinned`, upload to one, run a 20 ms
/// kernel that fills the GPU, download from the other, and free both. Returns the time for 12 such
/// batches.
tools::Seconds run_pipeline(const Busy& busy, std::span<std::byte> pinned);

/// Eight streams in turn allocate four blocks of 256 MiB, run a 1 ms kernel of one block, and free.
/// Returns the time for 400 such jobs.
tools::Seconds run_jobs(const Busy& busy);

/// Four streams run 50 ms kernels over 2 GiB of temporaries each. Meanwhile another thread serves
/// requests: it allocates up to 4 MiB, runs a 20 us kernel, frees, and waits for the kernel.
/// Returns the time of the slowest request.
tools::Seconds run_urgent(const Busy& busy);

/// Eight at a time, a new thread with a new stream allocates 20 blocks of 1 KiB to 32 MiB, runs a
/// 100 us kernel, and frees. Returns whether 1,600 of them were done within `patience`.
bool run_brief(const Busy& busy, tools::Seconds patience);

/// Two producers allocate 1 to 128 MiB and run a 50 us kernel. Two consumers take the blocks from a
/// queue of 32, and each runs another kernel and frees on its own stream. Returns whether 4,000
/// blocks were done within `patience`.
bool run_feed(const Busy& busy, tools::Seconds patience);

}  // namespace quarry::bench
