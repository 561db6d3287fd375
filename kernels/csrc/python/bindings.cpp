// The Python face of the runtime.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dict_walk.h"
#include "named_kernel.h"
#include "runtime/openmp.h"
#include "runtime/plan.h"

using namespace fxlathe;

NB_MODULE(_native, module) {
  nb::class_<NamedKernel>(module, "Kernel")
      .def(nb::init<const std::string&, const std::string&>())
      .def("flatten", &NamedKernel::flatten)
      .def("__call__", &NamedKernel::operator())
      .def_ro("names", &NamedKernel::names)
      .def_ro("kinds", &NamedKernel::kind_names);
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
  module.def("assume_busy", assume_busy);
  module.def("release_threads", release_threads);
  // Not the affinity mask: with OMP_PROC_BIND, OpenMP has already bound this thread to one CPU.
  module.def("cpus", omp_get_num_procs);
  module.def("set_own_threads", omp_set_num_threads);
  module.def("available_isas", available_isas);
  nb::set_leak_warnings(false);
}
