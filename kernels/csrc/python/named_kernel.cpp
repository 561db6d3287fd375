#include "named_kernel.h"

#include <cctype>
#include <stdexcept>

namespace fxlathe {
namespace {

constexpr size_t kMostWords = 64;

template <class... Values>
std::string formatted(const char* text, const Values&... values) {
  return nb::str(text).format(values...).c_str();
}

// Meta, fake and freed tensors have a shape and no memory.
void* address_of(nb::handle tensor, nb::handle method) {
  if (tensor.is_none()) return nullptr;
  const uintptr_t address = nb::cast<uintptr_t>(tensor.attr(method)());
  if (!address && nb::cast<int64_t>(tensor.attr("numel")()))
    throw std::invalid_argument(
        "a kernel was given a tensor without values: it is fake, on the meta device, or its "
        "storage was freed. Give it a tensor on the CPU.");
  return reinterpret_cast<void*>(address);
}

}  // namespace

nb::dict numbered(const char* names) {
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

NamedKernel::NamedKernel(const std::string& isa, const std::string& name)
    : name_(name), kernel_(find_kernel(isa, name)) {
  kernel_.describe(*this);
  if (kinds.size() > kMostWords) throw std::logic_error(name + " has too many arguments");
  name_words(fields_[0], "");
}

void NamedKernel::word(const void* address, Kind kind, const char* choices) {
  if (address <= last_address_) throw std::logic_error(name_ + " lists its fields out of order");
  last_address_ = address;
  kinds.push_back(kind);
  fields_.push_back({"", {}, kind, numbered(choices ? choices : ""), {}});
}

void NamedKernel::group(int parts, const char* part_names) {
  Field whole{"", {}, {}, {}, {fields_.end() - parts, fields_.end()}};
  for (const auto [name, place] : numbered(part_names ? part_names : ""))
    whole.parts[nb::cast<int>(place)].name = nb::borrow(name);
  fields_.resize(fields_.size() - parts);
  fields_.push_back(std::move(whole));
}

void NamedKernel::name_words(Field& field, const std::string& path) {
  field.path = path.empty() ? name_ : name_ + "'s " + path;
  if (field.parts.empty()) names.push_back(path);
  for (Field& part : field.parts) {
    const std::string name =
        part.name ? nb::str(part.name).c_str() : std::to_string(&part - field.parts.data());
    name_words(part, path.empty() ? name : path + "." + name);
  }
}

nb::list NamedKernel::flatten(nb::handle arguments) const {
  nb::list words;
  flatten(fields_[0], arguments, words);
  return words;
}

void NamedKernel::flatten(const Field& field, nb::handle value, nb::list& words) const {
  if (field.parts.empty()) {
    if (value.is_none() && field.kind > Kind::kWritten) return words.append(0);
    return field.choices.empty() ? words.append(value) : words.append(chosen(field, value));
  }
  PyObject* const whole = value.ptr();
  const bool fits = field.parts[0].name ? PyDict_Check(whole)
                                        : PyList_Check(whole) || PyTuple_Check(whole);
  if (!value.is_none() && !(fits && nb::len(value) == field.parts.size())) misfit(field, value);
  for (const Field& part : field.parts) {
    const nb::handle item = value.is_none() ? whole
                            : part.name     ? PyDict_GetItem(whole, part.name.ptr())
                                        : PySequence_Fast_GET_ITEM(whole, &part - field.parts.data());
    if (!item) misfit(field, value);
    flatten(part, item, words);
  }
}

nb::object NamedKernel::chosen(const Field& field, nb::handle value) const {
  if (PyObject* const known = PyDict_GetItem(field.choices.ptr(), value.ptr()))
    return nb::borrow(known);
  const nb::object name = nb::str(value).attr("removeprefix")("torch.");
  if (!field.choices.contains(name))
    throw std::invalid_argument(
        formatted("{} is one of {}, not {!r}.", field.path.c_str(), nb::list(field.choices), value));
  field.choices[value] = field.choices[name];  // A dtype is found at once from now on.
  return field.choices[name];
}

void NamedKernel::misfit(const Field& field, nb::handle value) const {
  const char* const path = field.path.c_str();
  if (!field.parts[0].name)
    throw nb::type_error(formatted("{} is a list of {}.", path, field.parts.size()).c_str());
  nb::list wanted;
  for (const Field& part : field.parts) wanted.append(part.name);
  const nb::set all(wanted), given(PyDict_Check(value.ptr()) ? value : nb::dict());
  throw nb::type_error(formatted("{} takes {} by name. Missing: {}. Unknown: {}.", path, wanted,
                                 nb::list(all - given), nb::list(given - all)).c_str());
}

void NamedKernel::operator()(const nb::list& words) const {
  static const nb::handle to_write = PyUnicode_InternFromString("data_ptr");
  static const nb::handle to_read = PyUnicode_InternFromString("const_data_ptr");
  if (words.size() != kinds.size())
    throw std::invalid_argument(formatted("{} takes {} words.", name_.c_str(), kinds.size()));
  Argument arguments[kMostWords];
  // torch takes `data_ptr` for a write. It moves a lazily cloned tensor, with its views, to memory
  // of its own, so these addresses come before those that are only read.
  for (size_t i = 0; i < kinds.size(); ++i)
    if (kinds[i] == Kind::kWritten) arguments[i].pointer = address_of(words[i], to_write);
  for (size_t i = 0; i < kinds.size(); ++i) {
    const nb::handle word = PyList_GET_ITEM(words.ptr(), i);
    if (kinds[i] == Kind::kRead) arguments[i].pointer = address_of(word, to_read);
    if ((kinds[i] == Kind::kInteger && !nb::try_cast(word, arguments[i].integer)) ||
        (kinds[i] == Kind::kReal && !nb::try_cast(word, arguments[i].real)))
      throw nb::type_error(
          formatted("{}'s {} cannot be {!r}.", name_.c_str(), names[i].c_str(), word).c_str());
  }
  const Call only{&kernel_, arguments};
  nb::gil_scoped_release released;
  run(&only, 1);
}

}  // namespace fxlathe
