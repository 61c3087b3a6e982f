#pragma once

#include <strings.h>

#include <charconv>
#include <string>

#include <quarry/device.hpp>
#include <quarry/error.hpp>

namespace quarry::tools {

/// Reads the value of `--device`: "host", or a GPU's ordinal. It does not start CUDA.
[[nodiscard]] inline Device parse_device(const std::string& name) {
  if (strcasecmp(name.c_str(), "host") == 0) return Device::host();
  int ordinal = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), ordinal);
  if (error != std::errc{} || end != name.data() + name.size() || ordinal < 0) {
    throw InvalidArgument("--device takes \"host\" or a GPU's number, not \"" + name + '"');
  }
  return ordinal;
}

/// The reverse of `parse_device`.
[[nodiscard]] inline std::string device_name(Device device) {
  return device.is_host() ? "host" : std::to_string(device.ordinal());
}

}  // namespace quarry::tools
