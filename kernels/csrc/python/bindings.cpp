// The Python face of the runtime.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dict_walk.h"
#include "named_kernel.h"
#include "runtime/plan.h"

using namespace fxlathe;

NB_MODULE(_native, module) {
  nb::class_<NamedKernel>(module, "Kernel")
      .def(nb::init<const std::string&, const std::string&>())
      .def("flatten", nb::overload_cast<nb::handle>(&NamedKernel::flatten, nb::const_))
      .def("__call__", &NamedKernel::operator())
      .def_ro("names", &NamedKernel::names)
      .def_prop_ro("kinds", [](const NamedKernel& kernel) {
        const nb::list names(numbered(choices_of(Kind{})));
        nb::list kinds;
        for (const Kind kind : kernel.kinds) kinds.append(names[int(kind)]);
        return kinds;
      });
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<const std::string&, std::vector<Plan::Term>, const std::vector<Plan::Step>&,
                    std::vector<int64_t>, int64_t>())
      .def_ro_static("PLAIN", &Plan::kPlain)
      .def_ro_static("NUMBER", &Plan::kNumber)
      .def("evaluate", &Plan::evaluate)
      .def("run", &Plan::run, nb::call_guard<nb::gil_scoped_release>());
  module.attr("OPERATIONS") = numbered(choices_of(Operation{}));
  nb::class_<DictWalk>(module, "DictWalk")
      .def(nb::init<const std::vector<DictWalk::Step>&>())
      .def("__call__", &DictWalk::operator());
  module.def("set_largest_team", set_largest_team);
  module.def("release_threads", release_threads);
  module.def("cpu_has", cpu_has);
  module.def("available_isas", available_isas);
  nb::set_leak_warnings(false);
}
