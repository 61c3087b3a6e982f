#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <quarry/error.hpp>
#include <quarry/spec.hpp>

namespace {

/// Whether `read` worked. Any exception but `InvalidArgument` ends the run.
template <class Read>
bool accepted(Read read) try {
  static_cast<void>(read());
  return true;
} catch (const quarry::InvalidArgument&) {
  return false;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  accepted([&] { return quarry::format_size(quarry::parse_size(text)); });
  if (!accepted([&] { return quarry::Spec(text); })) return 0;

  const quarry::Spec spec(text);
  const quarry::Spec again(spec.to_string());
  if (again.name() != spec.name() || again.options() != spec.options()) std::abort();
  for (const auto& option : spec.options()) {
    accepted([&] { return spec.size(option.first); });
    accepted([&] { return spec.flag(option.first); });
  }
  return 0;
}
