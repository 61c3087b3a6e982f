#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace quarry::tools {

/// A log cannot be read. The message names the cause, and the line if there is one.
class TraceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  TraceError(std::size_t line, const std::string& cause)
      : std::runtime_error("line " + std::to_string(line) + ": " + cause) {}
};

}  // namespace quarry::tools
