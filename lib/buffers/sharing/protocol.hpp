#pragma once

// A handle names its owner's socket and a token. Another process connects, opens the token, gets a
// file descriptor for each chunk, and maps them. The owner keeps the block from being reused until
// that process closes the token or dies.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include <quarry/sharing.hpp>

#include "support/arithmetic.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// 128 random bits.
using Token = std::array<std::uint64_t, 2>;

/// What the bytes of a `SharedHandle` mean.
struct HandleFields {
  static constexpr std::uint64_t this_format = 0x0100'7972'7261'7571;  // "quarry", and version 1.

  [[nodiscard]] std::uint64_t expected_checksum() const noexcept {
    std::uint64_t sum = 0;
    for (const std::uint64_t word :
         {format, owner[0], owner[1], block[0], block[1], bytes, share}) {
      sum = hash(std::rotl(sum, 29) ^ word);
    }
    return sum;
  }

  std::uint64_t format = this_format;
  Token owner{};
  Token block{};
  std::uint64_t bytes = 0;
  std::uint64_t share = 0;  ///< Counts the block's handles.
  std::uint64_t checksum = 0;
};

inline std::string socket_name(const Token& owner) {
  return "quarry-" + std::to_string(owner[0]) + '-' + std::to_string(owner[1]);
}

struct Question {
  /// `open` is answered `busy` until the owner's writes are done, and `wait` only then. `close`
  /// gets no answer.
  enum class Kind : std::uint64_t { open, wait, get_chunk, close };

  Kind kind = Kind::open;
  Token block{};
  std::uint64_t number = 0;  ///< The handle's `share`, or the index of a chunk.
};

struct Answer {
  enum class Status : std::uint64_t { ok, stale, failed, busy };

  Status status = Status::stale;
  std::uint64_t chunks = 0;  ///< For `open`: how many there are,
  std::uint64_t offset = 0;  ///< and where the block starts in the first.
  std::uint64_t bytes = 0;   ///< Of all the chunks, or of the one that was asked for.
  std::array<char, 256> failure{};
};

struct Offer;
struct Connection;

/// Both sides' state in this process.
struct SharingState {
  static SharingState& get();

  Mutex mutex;
  std::optional<Token> owner;  ///< Set once this process listens.
  std::map<Token, std::weak_ptr<Offer>> offers;
  std::size_t offers_after_sweep = 0;
  std::map<Token, std::weak_ptr<Connection>> connections;  ///< By owner.
};

}  // namespace quarry::detail
