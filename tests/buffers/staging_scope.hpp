#pragma once

#include <quarry/staging.hpp>

namespace quarry::test {

/// Stages every copy, however small, through slots that a small copy fills many times over.
inline constexpr StagingOptions stage_everything{
    .pinned_bytes = 64 << 10, .threads = 3, .threshold_bytes = 0};

/// Uses other staging options for a scope. It starts and ends with no staging memory.
class StagingScope {
 public:
  explicit StagingScope(const StagingOptions& options) { set_staging_options(options); }
  ~StagingScope() { set_staging_options({}); }

  StagingScope(const StagingScope&) = delete;
  StagingScope& operator=(const StagingScope&) = delete;
};

}  // namespace quarry::test
