#pragma once

#include "buffers/sharing/protocol.hpp"

namespace quarry::detail {

struct Lease;

[[nodiscard]] Token random_token();

/// Starts the thread that answers other processes, unless it runs. Returns its socket's token.
[[nodiscard]] Token start_serving();

/// Says that an offered block has been freed. It needs the state's mutex.
void note_free(SharingState& state, const Token& block, Lease& lease) noexcept;

}  // namespace quarry::detail
