// Reports an index outside [0, limit), since a kernel cannot raise an error itself.
#include "kernel.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const int64_t* indices;
  int64_t count, limit;
  int64_t* fault;
  int64_t code;
};

Needs needs(const Args&, int) { return {false, 0}; }

void run(const Args& a, Team& team) {
  if (team.rank > 0) return;
  for (int64_t i = 0; i < a.count; ++i)
    if (a.indices[i] < 0 || a.indices[i] >= a.limit)
      __atomic_store_n(a.fault, a.code, __ATOMIC_RELAXED);
}

}  // namespace

FXLATHE_KERNEL(check_indices, Args, "piiwi");

}  // namespace fxlathe::FXLATHE_ISA
