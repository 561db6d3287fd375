// What the extension takes from torch's OpenMP runtime. Apple's compiler has no <omp.h>.
// CMakeLists.txt reads the functions' names from here.
#pragma once

extern "C" {
int omp_get_max_threads();
int omp_get_num_procs();
int omp_get_proc_bind();
int omp_get_thread_num();
int omp_in_parallel();
int omp_pause_resource_all(int kind);
void omp_set_num_threads(int threads);
}

namespace fxlathe {

// The standard fixes these values.
constexpr int kOmpProcBindFalse = 0, kOmpPauseSoft = 1;

}  // namespace fxlathe
