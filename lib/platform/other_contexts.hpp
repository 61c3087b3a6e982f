#pragma once

#include <memory>

#include <quarry/stream.hpp>

#include "platform/fence.hpp"

// Quarry works in a device's primary context, whose events see only its own streams. A bare stream
// may be another context's, and stream 0 is that of whichever context is current.
namespace quarry::detail {

/// Whether this thread's work on a running `stream` goes to the context of `epoch`, which is alive.
/// A default stream is taken to mean that GPU's, even while another GPU is current.
[[nodiscard]] bool runs_in(const Epoch& epoch, StreamRef stream) noexcept;

/// Throws, and says why, if Quarry cannot follow the work on a running `stream` as part of `epoch`.
void require_servable(const Epoch& epoch, StreamRef stream);

/// The GPU that runs `stream`. It is `assumed` for a default stream, and during a capture.
[[nodiscard]] Device device_of_stream(Device assumed, CUstream stream);

/// A fence behind a running stream of another context on the GPU of `epoch`. Where that context
/// cannot record one, it waits for the stream.
[[nodiscard]] std::shared_ptr<const Fence> fence_in_other_context(const Epoch& epoch,
                                                                  CUstream stream);

}  // namespace quarry::detail
