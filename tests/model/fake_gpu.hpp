#pragma once

#include <driver_types.h>

#include <cstddef>

/// Stands in for CUDA's runtime and driver, with an H100's prices and no memory behind its pages.
/// Time passes only when a call is charged for, or a thread waits. Threads must take turns.
namespace quarry::model {

/// What has happened since the program began.
struct Counts {
  double ns = 0;  ///< The time on the model's clock.
  std::size_t created_chunks = 0;
  std::size_t mapped_chunks = 0;
  std::size_t fences = 0;
  std::size_t device_waits = 0;

  friend Counts operator-(const Counts& later, const Counts& earlier) {
    return {later.ns - earlier.ns, later.created_chunks - earlier.created_chunks,
            later.mapped_chunks - earlier.mapped_chunks, later.fences - earlier.fences,
            later.device_waits - earlier.device_waits};
  }
};

[[nodiscard]] Counts counts();

/// Whether a kernel needs the whole GPU, or runs beside those of other streams.
enum class Fills : bool { a_part, the_gpu };

/// Queues a kernel that runs for `ns`.
void launch(cudaStream_t stream, double ns, Fills fills);

/// The time at which the work that `stream` has now will be finished.
[[nodiscard]] double finish_time(cudaStream_t stream);

/// Lets time pass until `ns`, unless it is later already.
void wait_until(double ns);

}  // namespace quarry::model
