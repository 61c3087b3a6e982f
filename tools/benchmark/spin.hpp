#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include <quarry/stream.hpp>

namespace quarry::bench {

/// How much of the GPU a kernel occupies.
enum class Width : std::uint8_t { one_block, whole_gpu };

/// Queues a kernel that runs for `time`, and then writes the first and the last of `bytes` at
/// `memory`, so that it fails if they have been unmapped meanwhile.
void spin(const Stream& stream, std::chrono::nanoseconds time, void* memory, std::size_t bytes,
          Width width = Width::one_block);

}  // namespace quarry::bench
