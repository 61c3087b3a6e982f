#pragma once

namespace quarry::detail {

/// The process's one `T`, made on first use and never destroyed, because static and thread-local
/// buffers may still be freed while the process exits.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace quarry::detail
