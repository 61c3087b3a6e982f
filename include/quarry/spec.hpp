#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <quarry/detail/export.hpp>

namespace quarry {

/// Reads a size such as "4096", "512 MiB" or "1.5GB". KiB, MiB, GiB and TiB are powers of 1024, as
/// are K, M, G and T; kB, MB, GB and TB are powers of 1000. Letter case does not matter.
[[nodiscard]] QUARRY_API std::size_t parse_size(std::string_view text);

/// Writes a size for people to read, such as "1.50 GiB".
[[nodiscard]] QUARRY_API std::string format_size(std::size_t bytes);

/// A strategy's name and options, written `name[:key=value,...]`.
///
/// Names and keys are case-insensitive, spaces around any part are ignored, and a key on its own
/// means `key=on`.
class QUARRY_API Spec {
 public:
  /// Values by key, with the keys in lower case.
  using Options = std::map<std::string, std::string, std::less<>>;

  /// Parses `text`. Throws `InvalidArgument` if it is malformed.
  explicit Spec(std::string_view text);

  /// The strategy's name, in lower case.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  /// Every option that was given.
  [[nodiscard]] const Options& options() const noexcept { return options_; }

  /// An option's value as it was written.
  [[nodiscard]] std::optional<std::string> text(std::string_view key) const;

  /// An option's value as a size. Throws `InvalidArgument` if it is not one.
  [[nodiscard]] std::optional<std::size_t> size(std::string_view key) const;

  /// An option's value as on/off, true/false, yes/no or 1/0. Throws `InvalidArgument` otherwise.
  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;

  /// The spec in its canonical form, which parses to the same thing.
  [[nodiscard]] std::string to_string() const;

 private:
  std::string name_;
  Options options_;
};

}  // namespace quarry
