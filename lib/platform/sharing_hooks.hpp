#pragma once

// What the lower layers tell the code that shares memory between processes. That code sets each
// hook when it first needs it, so a program that shares nothing calls none.

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "platform/epoch.hpp"
#include "platform/fence.hpp"
#include "platform/pages.hpp"

namespace quarry::detail {

template <class... Arguments>
class Hook {
 public:
  void set(void (*function)(Arguments...)) noexcept { function_ = function; }

  void operator()(Arguments... arguments) const {
    if (const auto function = function_.load(); function != nullptr && !forked) {
      function(arguments...);
    }
  }

 private:
  std::atomic<void (*)(Arguments...)> function_{nullptr};
};

/// A GPU's chunk is about to be released. It stays on the device while another process has it.
inline Hook<Pages::Chunk> before_chunk_release;

/// Has other processes give back the freed blocks and released chunks that they no longer use, and
/// waits for that. Hold no lock.
inline Hook<> recall_from_other_processes;

/// A sent tensor stays live after its drop, until PyTorch is told to look whether its receivers are
/// done with it. This does that, and returns whether it freed any.
inline std::atomic<bool (*)()> sent_tensor_collector{nullptr};

/// Calls it, if a tensor has been sent. Hold no lock.
inline bool collect_sent_tensors() {
  const auto collect = sent_tensor_collector.load();
  return collect != nullptr && !forked && collect();
}

/// For each GPU, a bit for every other GPU that one of its allocators has been opened to.
inline std::array<std::atomic<std::uint64_t>, max_gpus> peers_of_gpu{};

/// Calls `visit` with a GPU, and then with each of those peers.
template <class Visit>
void for_gpu_and_peers(Device gpu, const Visit& visit) {
  visit(gpu);
  for (std::uint64_t peers = peers_of_gpu.at(gpu.ordinal()); peers != 0; peers &= peers - 1) {
    visit(Device(std::countr_zero(peers)));
  }
}

/// Blocks until the work so far of those peers has finished. Hold no lock.
inline void wait_for_peers(Device gpu) {
  for_gpu_and_peers(gpu, [&](Device each) {
    const std::optional<Epoch> epoch = each != gpu ? Epoch::running(each) : std::nullopt;
    if (epoch) wait_for_device(*epoch);
  });
}

/// A GPU has got a new peer.
inline Hook<> after_new_peer;

}  // namespace quarry::detail
