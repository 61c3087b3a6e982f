#include "context/seed_sequence.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

/// SplitMix64's scrambler, so that neighbouring numbers have nothing in common. It keeps 0 as 0.
std::uint64_t scrambled(std::uint64_t bits) noexcept {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

/// A hash of a list of numbers, from the hash of the list before its last one.
std::uint64_t extended(std::uint64_t list, std::uint64_t last) noexcept {
  return scrambled(list + hash(last));
}

/// A hash of the forks that led to this process, such as "the third child of the first child". It
/// is 0 without any. Unlike a process ID, it is the same in every run.
std::atomic<std::uint64_t> ancestry{0};

[[gnu::constructor]] void follow_forks() {
  static std::atomic<std::uint64_t> children{0};
  static thread_local std::uint64_t this_child = 0;  // Two threads may fork at once.
  pthread_atfork([] { this_child = ++children; }, nullptr,
                 [] { ancestry = extended(ancestry, this_child); });
}

/// Where launchers put a process's rank.
constexpr std::array rank_variables{
    "OMPI_COMM_WORLD_RANK",  // Open MPI
    "PMIX_RANK",             // Any launcher that serves PMIx
    "PMI_RANK",              // Hydra, the launcher of MPICH and its derivatives
    "PMI_ID",                // Hydra with -pmi-port, and MVAPICH's mpirun_rsh
    "MV2_COMM_WORLD_RANK",   // MVAPICH2
    "SLURM_PROCID",          // srun
    "RANK",                  // torchrun
};

/// A hash of the process's ancestry and ranks, which is 0 for a lone process and for rank 0. Every
/// rank counts, since launchers nest: srun may start a torchrun on each node.
std::uint64_t process_identity() noexcept {
  std::uint64_t identity = ancestry;
  for (std::size_t i = 0; i < rank_variables.size(); ++i) {
    const char* text = std::getenv(rank_variables.at(i));  // NOLINT(concurrency-mt-unsafe)
    const std::uint64_t rank = text != nullptr ? std::strtoull(text, nullptr, 10) : 0;
    if (rank != 0) identity = extended(extended(identity, ~i), rank);
  }
  return identity;
}

}  // namespace

void SeedSequence::restart(std::uint64_t seed) noexcept {
  const std::scoped_lock lock(mutex_);
  start_ = Start::given;
  position_ = scrambled(seed);
}

std::uint64_t SeedSequence::next() noexcept {
  // They count down from 0, and so meet none of the small seeds that users choose.
  static std::atomic<std::uint64_t> next_unseeded{0};
  const std::scoped_lock lock(mutex_);
  if (start_ == Start::none || (start_ == Start::automatic && ancestry_ != ancestry)) {
    start_ = Start::automatic;
    ancestry_ = ancestry;
    position_ = scrambled(process_identity() + next_unseeded--);
  }
  return scrambled(position_ += hash(1));
}

}  // namespace quarry::detail
