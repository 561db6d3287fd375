// A kernel as Python calls it. It trusts its addresses: the ops check every tensor first.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <cctype>

#include "runtime/runtime.h"

namespace fxlathe {

namespace nb = nanobind;

// "kAdd, kFloorDivide" as {"add": 0, "floor_divide": 1}.
inline nb::dict numbered(const char* names) {
  nb::dict numbers;
  for (const char* at = names; *at; at += std::strspn(at, ", ")) {
    std::string name;
    for (at += at[0] == 'k' && std::isupper(at[1]); *at && *at != ','; ++at) {
      if (std::isupper(*at) && !name.empty()) name += '_';
      name += char(std::tolower(*at));
    }
    numbers[nb::steal(PyUnicode_InternFromString(name.c_str()))] = numbers.size();
  }
  return numbers;
}

class NamedKernel {
 public:
  std::vector<std::string> names;  // Of the words, such as "weights.0.data".
  nb::list kind_names;

  NamedKernel(const std::string& isa, const std::string& name)
      : name_(name), kernel_(find_kernel(isa, name)) {}

  // One word for each of `names`. A struct is a dict, an array a list or a tuple, and None is zeros.
  nb::list flatten(nb::handle arguments) const {
    nb::list words;
    append(whole_, arguments, words);
    return words;
  }

  // Takes such words, with tensors for the pointers.
  void operator()(const nb::list& given) const {
    static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    const auto to_write = [](nb::handle tensor) { return tensor.attr(data_ptr)(); };
    if (given.size() != kinds_.size())
      raise(PyExc_ValueError, "{} takes {} words.", name_, kinds_.size());
    std::vector<int64_t> words(kinds_.size());
    // torch takes `data_ptr` for a write. It moves a lazily cloned tensor, with its views, to memory
    // of its own, so these addresses come before those that are only read.
    for (size_t i = 0; i < words.size(); ++i)
      if (kinds_[i] == Kind::kWritten) words[i] = address_of(given[i], to_write);
    for (size_t i = 0; i < words.size(); ++i) {
      const nb::handle word = PyList_GetItem(given.ptr(), i);
      if (kinds_[i] == Kind::kRead) words[i] = address_of(word, to_read_);
      else if (double real; kinds_[i] == Kind::kReal && nb::try_cast(word, real))
        words[i] = std::bit_cast<int64_t>(real);
      else if (kinds_[i] != Kind::kWritten && !nb::try_cast(word, words[i]))
        raise(PyExc_TypeError, "{}'s {} cannot be {!r}.", name_, names[i], word);
    }
    nb::gil_scoped_release released;
    run({{{&kernel_, words.data()}}});
  }

 private:
  struct Field {
    Kind kind;
    std::string title;
    nb::object key;    // In its struct or array.
    nb::dict numbers;  // Of an enum's values or a struct's fields.
    std::vector<Field> parts = {};
  };

  [[noreturn]] static void raise(PyObject* type, const char* text, const auto&... values) {
    PyErr_SetObject(type, nb::str(text).format(values...).ptr());
    throw nb::python_error();
  }

  // Meta, fake and freed tensors have a shape and no memory.
  static uintptr_t address_of(nb::handle tensor, const auto& ask) {
    if (tensor.is_none()) return 0;
    const uintptr_t address = nb::cast<uintptr_t>(ask(tensor));
    if (!address && nb::cast<int64_t>(tensor.attr("numel")()))
      refuse("a kernel was given a tensor without values: it is fake, on the meta device, or its "
             "storage was freed. Give it a tensor on the CPU.");
    return address;
  }

  Field describe(const Type& type, const std::string& path, nb::object key) {
    Field field{type.kind, path.empty() ? name_ : name_ + "'s " + path, key, numbered(type.names)};
    for (int i = 0; i < type.count; ++i) {
      key = type.kind == Kind::kArray ? nb::cast(i) : nb::object(field.numbers.keys()[i]);
      const std::string name = nb::str(key).c_str();
      field.parts.push_back(describe(type.part(i), path.empty() ? name : path + "." + name, key));
    }
    if (type.count) return field;
    names.push_back(path);
    kind_names.append(numbered(choices_of(type.kind)).keys()[int(type.kind)]);
    return field;
  }

  static void append(const Field& field, nb::handle value, nb::list& words) {
    if (field.parts.empty()) {
      if (value.is_none() && field.kind > Kind::kWritten) return words.append(0);
      return words.append(field.numbers.empty() ? value : chosen(field, value));
    }
    if (!value.is_none() && size_t(PyObject_Size(value.ptr())) != field.parts.size())
      misfit(field, value);
    for (const Field& part : field.parts) {
      const nb::object item =
          value.is_none() ? nb::none() : nb::steal(PyObject_GetItem(value.ptr(), part.key.ptr()));
      if (!item) misfit(field, value);
      append(part, item, words);
    }
  }

  static nb::handle chosen(const Field& field, nb::handle value) {
    if (PyObject* const known = PyDict_GetItem(field.numbers.ptr(), value.ptr())) return known;
    const nb::object name = nb::str(value).attr("removeprefix")("torch.");
    if (!field.numbers.contains(name))
      raise(PyExc_ValueError, "{} is one of {}, not {!r}.", field.title, field.numbers.keys(), value);
    field.numbers[value] = field.numbers[name];  // A dtype is found at once from now on.
    return chosen(field, value);
  }

  [[noreturn]] static void misfit(const Field& field, nb::handle value) {
    PyErr_Clear();
    if (field.kind == Kind::kArray)
      raise(PyExc_TypeError, "{} is a list of {}.", field.title, field.parts.size());
    const nb::set all(field.numbers), given(PyDict_Check(value.ptr()) ? value : nb::dict());
    raise(PyExc_TypeError, "{} takes {} by name. Missing: {}. Unknown: {}.", field.title,
          field.numbers.keys(), nb::list(all - given), nb::list(given - all));
  }

  const std::string name_;
  const Kernel& kernel_;
  const std::vector<Kind> kinds_ = kinds_of(kernel_.signature);
  const Field whole_ = describe(kernel_.signature, "", {});
  // How to take an address without counting as a write depends on torch's release.
  const nb::object to_read_ =
      nb::module_::import_("fxlathe.kernels.torch_private").attr("address_of");
};

}  // namespace fxlathe
