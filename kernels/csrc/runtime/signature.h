// How a kernel declares its arguments, so that Python can pass them by name.
//
// They are a struct of 8-byte words: pointers, which the kernel writes through unless they are to
// const; int64_t; double; enums made by FXLATHE_ENUM; and arrays and structs of those.
#pragma once

#include <algorithm>
#include <iterator>
#include <cstdint>
#include <type_traits>

// Python spells kGeluTanh as "gelu_tanh", and kFloat32 also as torch.float32.
#define FXLATHE_ENUM(Name, ...)              \
  enum class Name : int64_t { __VA_ARGS__ }; \
  constexpr const char* choices_of(Name) { return #__VA_ARGS__; }

// Follows the fields of a struct of arguments, and lists them in order.
#define FXLATHE_FIELDS(...) \
  constexpr Type signature() const { return struct_of(*this, #__VA_ARGS__, __VA_ARGS__); }

namespace fxlathe {

FXLATHE_ENUM(Kind, kRead, kWritten, kInteger, kReal, kArray, kStruct)

struct Type {
  Kind kind;
  const char* names = "";  // Of an enum's values or a struct's fields, as the source spells them.
  int count = 0;           // Of the parts.
  const Type* parts = nullptr;

  const Type& part(int index) const { return parts[kind == Kind::kArray ? 0 : index]; }
};

template <class T>
constexpr Type type_of();

template <class... T>
constexpr Type kTypes[] = {type_of<T>()...};

template <class T>
constexpr Type type_of() {
  using namespace std;
  if constexpr (is_class_v<T>) return T{}.signature();
  else if constexpr (is_array_v<T>) return {Kind::kArray, "", extent_v<T>, kTypes<remove_extent_t<T>>};
  else if constexpr (sizeof(T) != 8) throw "every word has 8 bytes";
  else if constexpr (is_enum_v<T>) return {Kind::kInteger, choices_of(T{})};
  else if constexpr (is_arithmetic_v<T>) return {is_integral_v<T> ? Kind::kInteger : Kind::kReal};
  else return {is_const_v<remove_pointer_t<T>> ? Kind::kRead : Kind::kWritten};
}

template <class... Fields>
constexpr Type struct_of(const auto& whole, const char* names, const Fields&... fields) {
  const void* const addresses[] = {&fields...};
  if (sizeof whole != (sizeof fields + ...) || !std::is_sorted(addresses, std::end(addresses)))
    throw "FXLATHE_FIELDS must list every field, in order";  // Which stops the compiler.
  return {Kind::kStruct, names, sizeof...(Fields), kTypes<Fields...>};
}

}  // namespace fxlathe
