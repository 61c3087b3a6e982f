#pragma once

/// Marks a name that the shared library exports. Everything else is hidden.
#define QUARRY_API __attribute__((visibility("default")))
