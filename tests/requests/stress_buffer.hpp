#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <quarry/quarry.hpp>

namespace quarry::test::stress {

/// A buffer that knows what it should hold, however it grows and shrinks. Sizes are in bytes, and
/// are rounded down to whole elements. A call that is refused throws, and changes nothing.
class CheckedBuffer {
 public:
  explicit CheckedBuffer(Context context);

  /// Appends `bytes` from another buffer, which repeat `value`.
  void append(std::size_t bytes, std::uint32_t value);

  void reserve_more(std::size_t bytes);

  /// Drops the last piece that was appended, and gives back the spare room.
  void shrink();

  /// Queues a check of every element.
  void check_contents() const;

  [[nodiscard]] bool has_room_for_a_piece() const;

 private:
  using Element = std::uint32_t;

  struct Piece {
    std::size_t count;
    Element value;
  };

  Context context_;
  Buffer<Element> buffer_;
  std::vector<Piece> pieces_;
};

}  // namespace quarry::test::stress
