// A kernel as Python calls it. It trusts its addresses: the ops check every tensor first.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "runtime/runtime.h"

namespace fxlathe {

namespace nb = nanobind;

// "kAdd, kFloorDivide" as {"add": 0, "floor_divide": 1}.
nb::dict numbered(const char* names);

class NamedKernel : Describer {
 public:
  NamedKernel(const std::string& isa, const std::string& name);

  // One word for each of `names`. A struct is a dict, an array a list or a tuple, and None is zeros.
  nb::list flatten(nb::handle arguments) const;

  // Takes such words, with tensors for the pointers.
  void operator()(const nb::list& words) const;

  std::vector<std::string> names;  // Such as "weights.0.data".
  std::vector<Kind> kinds;

 private:
  struct Field {
    std::string path;
    nb::object name;  // In its struct; none in an array.
    Kind kind;
    nb::dict choices;
    std::vector<Field> parts;
  };

  void word(const void* address, Kind kind, const char* choices) override;
  void group(int parts, const char* part_names) override;
  void name_words(Field& field, const std::string& path);
  void flatten(const Field& field, nb::handle value, nb::list& words) const;
  nb::object chosen(const Field& field, nb::handle value) const;
  [[noreturn]] void misfit(const Field& field, nb::handle value) const;

  const std::string name_;
  const Kernel& kernel_;
  std::vector<Field> fields_;  // Those that are in no group yet: in the end, the whole alone.
  const void* last_address_ = nullptr;
};

}  // namespace fxlathe
