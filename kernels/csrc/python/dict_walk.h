// Looks up a tree of values in nested Python dicts, and checks them. See backends/dynamo/guards.py.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>

#include "runtime/runtime.h"

namespace fxlathe {

namespace nb = nanobind;

class DictWalk {
 public:
  // (parent, key, type, constant, wanted). Values are numbered from 1, after the root, and come
  // after their parents. With a key of None the value is its parent's `__dict__`. With a type of
  // None it must be missing. `constant` is empty, or holds what the value must equal.
  using Step = std::tuple<size_t, nb::object, nb::object, nb::tuple, bool>;

  explicit DictWalk(const std::vector<Step>& steps) {
    for (const auto& [parent, key, type, constant, wanted] : steps) {
      const bool known = parent == 0 || (parent <= entries_.size() && entries_[parent - 1].type);
      if (!known || (!key.is_none() && !PyUnicode_CheckExact(key.ptr())))
        refuse("a step needs an earlier parent, and a string or None for key");
      const nb::object equals = constant.size() ? nb::object(constant[0]) : nb::object();
      entries_.push_back({parent, or_null(key), or_null(type), equals, wanted && !type.is_none()});
    }
  }

  // The wanted values in order, or None if any check fails.
  nb::object operator()(nb::handle root) const {
    // Borrowed: nothing below runs Python code or drops a reference, so all stay alive.
    std::vector<PyObject*> found(entries_.size() + 1);
    found[0] = root.ptr();
    for (size_t begin = 0, end = 0; begin < entries_.size(); begin = end) {
      while (end < std::min(entries_.size(), begin + kBatch) && entries_[end].parent <= begin) ++end;
      for (size_t i = begin; i < end; ++i) prefetch_table(found[entries_[i].parent]);
      for (size_t i = begin; i < end; ++i) {
        found[i + 1] = look_up(found[entries_[i].parent], entries_[i].key.ptr());
        __builtin_prefetch(found[i + 1]);
      }
      for (size_t i = begin; i < end; ++i)
        if (!holds(entries_[i], found[i + 1])) return nb::none();
    }
    nb::list wanted;
    for (size_t i = 0; i < entries_.size(); ++i)
      if (entries_[i].wanted) wanted.append(nb::handle(found[i + 1]));
    return wanted;
  }

 private:
  static constexpr size_t kBatch = 64;  // Lookups whose cache misses overlap.

  struct Entry {
    size_t parent;
    nb::object key, type, constant;
    bool wanted;
  };

  static nb::object or_null(const nb::object& value) { return value.is_none() ? nb::object() : value; }

  // A dict as CPython lays it out, which the stable ABI hides. Its pointers are only prefetched,
  // so another layout costs time and nothing else.
  struct DictLayout {
    PyObject head;
    Py_ssize_t used;
    uint64_t tag;
    const char *keys, *values;
  };

  void prefetch_table(PyObject* parent) const {
    const char* const at = reinterpret_cast<const char*>(parent);
    if (!PyDict_CheckExact(parent)) return __builtin_prefetch(at - 24);  // Where `__dict__` is kept.
    if (dict_bytes_ != sizeof(DictLayout)) return;
    DictLayout dict;
    std::memcpy(&dict, at, sizeof dict);
    for (int offset = 0; offset < 64 + 20 * std::min<int>(dict.used, 32); offset += 64)
      __builtin_prefetch(dict.keys + offset);
    if (dict.values) __builtin_prefetch(dict.values);
  }

  static PyObject* look_up(PyObject* parent, PyObject* key) {
    if (key) return PyDict_CheckExact(parent) ? PyDict_GetItem(parent, key) : nullptr;
    PyObject* const dict = PyObject_GenericGetDict(parent, nullptr);
    if (!dict) PyErr_Clear();
    Py_XDECREF(dict);  // Its owner still holds it.
    return dict;
  }

  static bool holds(const Entry& entry, PyObject* value) {
    if (!value || !entry.type) return !value && !entry.type;
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != entry.type.ptr()) return false;
    const int equal = entry.constant ? PyObject_RichCompareBool(value, entry.constant.ptr(), Py_EQ) : 1;
    if (equal < 0) PyErr_Clear();
    return equal > 0;
  }

  std::vector<Entry> entries_;
  const size_t dict_bytes_ = nb::cast<size_t>(nb::dict().type().attr("__basicsize__"));
};

}  // namespace fxlathe
