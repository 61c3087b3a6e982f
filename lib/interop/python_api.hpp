// The few functions of Python's stable ABI that the library calls. They are weak symbols, so the
// library needs no Python to build or to load, and one build serves every version.

#pragma once

#include <sys/types.h>

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming): the names are Python's.
extern "C" {

struct PyObject;

[[gnu::weak]] void* PyGILState_GetThisThreadState();
[[gnu::weak]] void* PyType_GetSlot(const PyObject* type, int slot);
[[gnu::weak]] char* PyByteArray_AsString(PyObject* array);
[[gnu::weak]] ssize_t PyTuple_Size(PyObject* tuple);
[[gnu::weak]] PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

namespace quarry::detail {

/// The numbers of `PyType_GetSlot`.
inline constexpr int traverse_slot = 71;

/// The field that lies `offset` bytes into one of Python's structures.
template <class Field>
[[nodiscard]] Field& field_at(void* structure, std::size_t offset) noexcept {
  return *reinterpret_cast<Field*>(static_cast<std::byte*>(structure) + offset);
}

}  // namespace quarry::detail
