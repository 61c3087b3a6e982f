// The part of Python's stable ABI that the library uses. The functions are weak symbols, so the
// library needs no Python to build or to load, and one build serves every version.

#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

extern "C" {

struct PyObject;

struct PyMethodDef {
  const char* name;
  void* function;
  int flags;
  const char* doc;
};

struct PyType_Slot {
  int slot;
  void* value;
};

struct PyType_Spec {
  const char* name;
  int object_bytes;
  int item_bytes;
  unsigned flags;
  PyType_Slot* slots;
};

[[gnu::weak]] extern PyObject* PyExc_TypeError;

[[gnu::weak]] char* PyByteArray_AsString(PyObject* array);
[[gnu::weak]] PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);
[[gnu::weak]] PyObject* PyDict_GetItem(PyObject* dict, PyObject* key);
[[gnu::weak]] PyObject* PyDict_New();
[[gnu::weak]] int PyDict_SetItem(PyObject* dict, PyObject* key, PyObject* value);
[[gnu::weak]] int PyDict_SetItemString(PyObject* dict, const char* key, PyObject* value);
[[gnu::weak]] ssize_t PyDict_Size(PyObject* dict);
[[gnu::weak]] void PyErr_Clear();
[[gnu::weak]] void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
[[gnu::weak]] void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
[[gnu::weak]] void PyErr_SetString(PyObject* type, const char* message);
[[gnu::weak]] void PyErr_WriteUnraisable(PyObject* where);
[[gnu::weak]] void PyEval_RestoreThread(void* thread);
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void* PyGILState_GetThisThreadState();
[[gnu::weak]] PyObject* PyList_GetItem(PyObject* list, ssize_t index);
[[gnu::weak]] ssize_t PyList_Size(PyObject* list);
[[gnu::weak]] std::size_t PyLong_AsSize_t(PyObject* number);
[[gnu::weak]] PyObject* PyLong_FromSize_t(std::size_t number);
[[gnu::weak]] PyObject* PyMapping_Values(PyObject* mapping);
[[gnu::weak]] ssize_t PyNumber_AsSsize_t(PyObject* number, PyObject* overflow_error);
[[gnu::weak]] PyObject* PyObject_Call(PyObject* function, PyObject* arguments, PyObject* keywords);
[[gnu::weak]] PyObject* PyObject_CallFunction(PyObject* function, const char* format, ...);
[[gnu::weak]] PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);
[[gnu::weak]] PyObject* PyObject_CallNoArgs(PyObject* function);
[[gnu::weak]] void PyObject_Free(void* object);
[[gnu::weak]] PyObject* PyObject_GetAttrString(PyObject* object, const char* name);
[[gnu::weak]] PyObject* PyThreadState_GetDict();
[[gnu::weak]] PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);
[[gnu::weak]] ssize_t PyTuple_Size(PyObject* tuple);
[[gnu::weak]] PyObject* PyType_FromSpecWithBases(PyType_Spec* spec, PyObject* bases);
[[gnu::weak]] PyObject* PyType_GenericAlloc(PyObject* type, ssize_t items);
[[gnu::weak]] void* PyType_GetSlot(const PyObject* type, int slot);
[[gnu::weak]] int PyUnicode_CompareWithASCIIString(PyObject* text, const char* other);
[[gnu::weak]] PyObject* Py_BuildValue(const char* format, ...);
[[gnu::weak]] void Py_DecRef(PyObject* object);

}  // extern "C"

namespace quarry::detail::python {

// Python's `Py_tp_dealloc`, `Py_tp_methods`, `Py_tp_new` and `Py_tp_traverse`.
inline constexpr int dealloc_slot = 52;
inline constexpr int methods_slot = 64;
inline constexpr int new_slot = 65;
inline constexpr int traverse_slot = 71;

// Its `METH_FASTCALL | METH_KEYWORDS`, `METH_NOARGS` and `Py_TPFLAGS_DISALLOW_INSTANTIATION`.
inline constexpr int takes_keywords = 0x82;
inline constexpr int takes_no_arguments = 4;
inline constexpr unsigned has_no_constructor = 1U << 7U;

/// The field that lies `offset` bytes into one of Python's structures.
template <class Field>
[[nodiscard]] Field& field_at(void* structure, std::size_t offset) noexcept {
  return *reinterpret_cast<Field*>(static_cast<std::byte*>(structure) + offset);
}

struct DropReference {
  void operator()(PyObject* object) const noexcept { Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, DropReference>;

/// Takes this thread's pending Python exception, if it has one, until `restore`.
class Exception {
 public:
  Exception() noexcept { PyErr_Fetch(parts_.data(), &parts_[1], &parts_[2]); }

  Exception(Exception&& other) noexcept { std::swap(parts_, other.parts_); }
  Exception& operator=(Exception&&) = delete;

  ~Exception() {
    for (PyObject* part : parts_) {
      if (part != nullptr) Py_DecRef(part);
    }
  }

  void restore() noexcept {
    const auto [type, value, traceback] = std::exchange(parts_, {});
    PyErr_Restore(type, value, traceback);
  }

 private:
  std::array<PyObject*, 3> parts_{};
};

/// Takes the result of one of Python's functions, and throws its `Exception` if that is null.
inline Object own(PyObject* result) {
  if (result == nullptr) throw Exception();
  return Object(result);
}

/// Calls a function that may let go of the interpreter's lock and ask for it again.
///
/// At exit, Python ends a thread that asks by unwinding its stack, which would drop references
/// without the lock. So the thread stops here for good, as Python 3.14 and later make it do.
auto call_or_stop(auto* function, auto... arguments) noexcept try {
  return function(arguments...);
} catch (...) {
  while (true) pause();
}

inline Object call(PyObject* function) { return own(call_or_stop(PyObject_CallNoArgs, function)); }

template <class... Arguments>
Object call(PyObject* function, Arguments*... arguments) {
  return own(call_or_stop(PyObject_CallFunctionObjArgs, function, arguments..., nullptr));
}

/// Lets other Python threads run until the end of the scope. A request or a free may wait for a
/// host function that needs the interpreter's lock.
class Unlocked {
 public:
  Unlocked() noexcept = default;
  ~Unlocked() { call_or_stop(PyEval_RestoreThread, thread_); }

  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  void* thread_ = PyEval_SaveThread();
};

}  // namespace quarry::detail::python
