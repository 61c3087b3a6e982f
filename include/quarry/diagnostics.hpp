#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <quarry/detail/export.hpp>

namespace quarry {
namespace detail {
struct LabelNode;

/// Whether this thread holds one of the library's locks, and so must not wait for a GPU. The
/// simulated runtime of the tests checks that.
[[nodiscard]] QUARRY_API bool holds_a_lock() noexcept;
}  // namespace detail

/// Names the blocks that this thread allocates until the end of the scope. The name appears in
/// `Misuse` reports and among the largest holders in an `OutOfMemory` message. Nested labels are
/// joined with a slash. They may end in any order.
class QUARRY_API Label {
 public:
  /// Starts labelling blocks as `name`.
  explicit Label(std::string_view name);
  ~Label();

  Label(const Label&) = delete;
  Label& operator=(const Label&) = delete;

 private:
  detail::LabelNode* node_;
};

/// A mistake in the program, found by the `check` option.
struct Misuse {
  /// What went wrong.
  enum class Kind : std::uint8_t {
    double_free,      ///< The block was already freed. The free is ignored.
    foreign_pointer,  ///< This allocator did not hand the pointer out. The free is ignored.
    wrong_size,       ///< The free named another size. The block is freed at its true size.
    overrun,          ///< Something wrote into the guard bytes before or after the block.
    leak,             ///< The block was still live when its allocator, or the process, ended.
  };

  Kind kind = Kind::leak;         ///< What went wrong.
  const void* pointer = nullptr;  ///< The block.
  std::size_t bytes = 0;          ///< Its size; for a foreign pointer, the size the free named.
  std::string label;              ///< Its label, if it has one.
  std::string message;            ///< All of the above in a sentence.
};

/// Sets how much Quarry logs to standard error, in place of `QUARRY_LOG`: "trace", "debug",
/// "info", "warn", "error", "critical" or "off". The default is "error".
QUARRY_API void set_log_level(std::string_view level);

}  // namespace quarry
