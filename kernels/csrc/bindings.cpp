// The Python face of the runtime. It trusts its addresses: the ops check every tensor first.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "dict_walk.h"
#include "plan.h"
#include "runtime.h"

namespace nb = nanobind;
using namespace fxlathe;

namespace {

constexpr size_t kMaxArguments = 64;

// Meta, fake and freed tensors have a shape and no memory.
void* address_of(nb::handle tensor, const char* method) {
  if (tensor.is_none()) return nullptr;
  const uintptr_t address = nb::cast<uintptr_t>(tensor.attr(method)());
  if (!address && nb::cast<int64_t>(tensor.attr("numel")()))
    throw std::invalid_argument(
        "a kernel was given a tensor without values: it is fake, on the meta device, or its "
        "storage was freed. Give it a tensor on the CPU.");
  return reinterpret_cast<void*>(address);
}

void call(const Kernel& kernel, const nb::args& values) {
  const size_t count = std::strlen(kernel.signature);
  if (values.size() != count || count > kMaxArguments)
    throw std::invalid_argument(std::string("this kernel's arguments are ") + kernel.signature);
  Argument arguments[kMaxArguments];
  // torch takes `data_ptr` for a write. It moves a lazily cloned tensor, with its views, to memory
  // of its own, so these addresses come before those that are only read.
  for (size_t i = 0; i < count; ++i)
    if (kernel.signature[i] == 'w') arguments[i].pointer = address_of(values[i], "data_ptr");
  for (size_t i = 0; i < count; ++i) {
    const nb::handle value = values[i];
    if (kernel.signature[i] == 'i')
      arguments[i].integer = nb::cast<int64_t>(value);
    else if (kernel.signature[i] == 'r')
      arguments[i].real = nb::cast<double>(value);
    else if (kernel.signature[i] == 'p')
      arguments[i].pointer = address_of(value, "const_data_ptr");
  }
  const Call only{&kernel, arguments};
  nb::gil_scoped_release released;
  run(&only, 1);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::class_<Kernel>(module, "Kernel").def("__call__", call).def_ro("signature", &Kernel::signature);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<const std::string&, std::vector<Plan::Term>, const std::vector<Plan::Step>&,
                    std::vector<int64_t>, int64_t>())
      .def("evaluate", &Plan::evaluate)
      .def("run", &Plan::run, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<DictWalk>(module, "DictWalk")
      .def(nb::init<const std::vector<DictWalk::Step>&>())
      .def("__call__", &DictWalk::operator());
  module.def("set_largest_team", set_largest_team);
  module.def("release_threads", release_threads);
  module.def("cpu_has", cpu_has);
  module.def("available_isas", available_isas);
  module.def("find_kernel", find_kernel, nb::rv_policy::copy);
  nb::set_leak_warnings(false);
}
