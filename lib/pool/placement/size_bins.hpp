#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "pool/placement/node_store.hpp"
#include "pool/placement/range.hpp"

namespace quarry::detail {

/// Sorts nodes by size into 32 bins per power of two, under a two-level bitmap that finds the next
/// occupied bin in constant time.
class SizeBins {
 public:
  /// No range is this large.
  static constexpr std::size_t size_limit = std::size_t{1} << 48U;

  static constexpr unsigned bin_of(std::size_t size) noexcept {
    const std::size_t granules = size / granule;
    const auto shift = static_cast<unsigned>(std::bit_width(granules / bins_per_level | 1U) - 1);
    return shift * bins_per_level + static_cast<unsigned>(granules >> shift);
  }

  /// The first node of the last occupied bin, or null.
  [[nodiscard]] Node* largest() const noexcept {
    if (occupied_words_ == 0) return nullptr;
    const auto word = std::bit_width(occupied_words_) - 1;
    return heads_[word * word_bits + std::bit_width(words_[word]) - 1];
  }

  /// The first node of the first occupied bin from `bin` on, or null.
  [[nodiscard]] Node* first_from(unsigned bin) const noexcept {
    unsigned word = bin / word_bits;
    std::uint64_t bits = words_[word] & (~std::uint64_t{0} << (bin % word_bits));
    if (bits == 0) {
      const std::uint64_t later_words = occupied_words_ & (~std::uint64_t{1} << word);
      if (later_words == 0) return nullptr;
      word = std::countr_zero(later_words);
      bits = words_[word];
    }
    return heads_[word * word_bits + std::countr_zero(bits)];
  }

  void add(Node* node) noexcept {
    const unsigned bin = bin_of(node->end - node->start);
    node->bin = bin;
    node->is_passed_over = false;
    node->is_sorted = false;
    node->link_in_bin = &heads_[bin];
    node->next_in_bin = heads_[bin];
    or_dummy(heads_[bin])->link_in_bin = &node->next_in_bin;
    heads_[bin] = node;
    words_[bin / word_bits] |= std::uint64_t{1} << (bin % word_bits);
    occupied_words_ |= std::uint64_t{1} << (bin / word_bits);
  }

  void remove(const Node* node) noexcept {
    const unsigned bin = node->bin;
    *node->link_in_bin = node->next_in_bin;
    or_dummy(node->next_in_bin)->link_in_bin = node->link_in_bin;
    std::uint64_t& word = words_[bin / word_bits];
    word &= ~(std::uint64_t{heads_[bin] == nullptr} << (bin % word_bits));
    occupied_words_ &= ~(std::uint64_t{word == 0} << (bin / word_bits));
  }

  void swap(SizeBins& other) noexcept {
    std::swap(occupied_words_, other.occupied_words_);
    words_.swap(other.words_);
    heads_.swap(other.heads_);
    for (SizeBins* bins : {this, &other}) {
      for (Node*& head : bins->heads_) or_dummy(head)->link_in_bin = &head;
    }
  }

 private:
  static constexpr unsigned bins_per_level = 32;
  static constexpr unsigned word_bits = 64;
  static constexpr std::size_t word_count = 19;

  // The processor cannot predict whether a list is empty, so this avoids a branch.
  Node* or_dummy(Node* node) noexcept { return node != nullptr ? node : &dummy_; }

  std::uint64_t occupied_words_ = 0;
  std::array<std::uint64_t, word_count> words_{};
  std::array<Node*, word_count * word_bits> heads_{};
  Node dummy_{};
};

static_assert(SizeBins::bin_of(SizeBins::size_limit) + 1 < 19 * 64);

}  // namespace quarry::detail
