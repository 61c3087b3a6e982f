#pragma once

#include <vector>

#include <quarry/stream.hpp>

#include "benchmark/contender.hpp"

namespace quarry::bench {

/// The bare handles of a setup's streams, which it keeps alive. A peer declares it before its
/// allocator, since allocators use their streams as they are destroyed.
class PeerStreams {
 public:
  explicit PeerStreams(const Setup& setup) : streams_(setup.streams) {}

  [[nodiscard]] cudaStream_t operator[](std::size_t index) const { return streams_[index].get(); }

  void replace(std::size_t index, const Stream& stream) { streams_[index] = stream; }

 private:
  std::vector<Stream> streams_;
};

}  // namespace quarry::bench

/// Marks a `MakeTarget` of an optional peer's module.
#define QUARRY_PEER_ENTRY extern "C" __attribute__((visibility("default")))
