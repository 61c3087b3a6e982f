#include "requests/stress_buffer.hpp"

#include <gtest/gtest.h>

#include <utility>

#include "harness/work.hpp"

namespace quarry::test::stress {

CheckedBuffer::CheckedBuffer(Context context)
    : context_(std::move(context)), buffer_(context_.allocate<Element>(0)) {}

void CheckedBuffer::append(std::size_t bytes, std::uint32_t value) {
  const Buffer<Element> piece = context_.allocate<Element>(bytes / sizeof(Element));
  if (piece.empty()) return;
  write(context_.device(), context_.stream(), {piece.data(), piece.size_bytes(), value});
  buffer_.append(piece);
  pieces_.push_back({piece.size(), value});
}

void CheckedBuffer::reserve_more(std::size_t bytes) {
  buffer_.reserve(buffer_.capacity() + (bytes / sizeof(Element)));
}

void CheckedBuffer::shrink() {
  if (!pieces_.empty()) {
    buffer_.resize(buffer_.size() - pieces_.back().count);
    pieces_.pop_back();
  }
  buffer_.shrink_to_fit();
}

void CheckedBuffer::check_contents() const {
  std::vector<Pattern> patterns;
  std::size_t offset = 0;
  for (const auto& [count, value] : pieces_) {
    patterns.push_back({buffer_.data() + offset, count * sizeof(Element), value});
    offset += count;
  }
  ASSERT_EQ(buffer_.size(), offset);
  check(context_.device(), context_.stream(), patterns);
}

bool CheckedBuffer::has_room_for_a_piece() const { return pieces_.size() < max_patterns; }

}  // namespace quarry::test::stress
