// How a kernel declares its arguments, so that Python can pass them by name.
//
// They are a struct of 8-byte words: pointers, which the kernel writes through unless they are to
// const; int64_t; double; enums made by FXLATHE_ENUM; and arrays and structs of those.
#pragma once

#include <cstdint>
#include <type_traits>

// Python spells kGeluTanh as "gelu_tanh", and kFloat32 also as torch.float32.
#define FXLATHE_ENUM(Name, ...)              \
  enum class Name : int64_t { __VA_ARGS__ }; \
  constexpr const char* choices_of(Name) { return #__VA_ARGS__; }

namespace fxlathe {

FXLATHE_ENUM(Kind, kRead, kWritten, kInteger, kReal)

// Is told each word in turn, and after the parts of an array or a struct, that they form one.
class Describer {
 public:
  // `choices` lists an enum's values, and `names` a struct's fields, as the source spells them.
  virtual void word(const void* address, Kind kind, const char* choices = nullptr) = 0;
  virtual void group(int /*parts*/, const char* /*names*/ = nullptr) {}
};

template <class T>
void describe(const T& field, Describer& to) {
  if constexpr (std::is_array_v<T>) {
    for (const auto& element : field) describe(element, to);
    to.group(std::extent_v<T>);
  } else if constexpr (std::is_pointer_v<T>) {
    to.word(&field, std::is_const_v<std::remove_pointer_t<T>> ? Kind::kRead : Kind::kWritten);
  } else if constexpr (std::is_enum_v<T>) {
    to.word(&field, Kind::kInteger, choices_of(field));
  } else if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, double>) {
    to.word(&field, std::is_integral_v<T> ? Kind::kInteger : Kind::kReal);
  } else {
    field.describe_fields(to);
  }
}

template <class Struct, class... Fields>
void describe_struct(const Struct&, Describer& to, const char* names, const Fields&... fields) {
  static_assert(sizeof(Struct) == (sizeof(Fields) + ...), "FXLATHE_FIELDS must list every field");
  (describe(fields, to), ...);
  to.group(sizeof...(fields), names);
}

}  // namespace fxlathe

// Follows the fields of a struct of arguments, and lists them in order.
#define FXLATHE_FIELDS(...) \
  void describe_fields(Describer& to) const { describe_struct(*this, to, #__VA_ARGS__, __VA_ARGS__); }
