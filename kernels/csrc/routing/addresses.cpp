// Writes the addresses of some tensors into a table, for a kernel that takes any number of them.
#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const void* tensors[32];
  int64_t count;
  void* table;
  FXLATHE_FIELDS(tensors, count, table)
};

Needs needs(const Args&, int) { return {false}; }

void run(const Args& a, Team&) { std::memcpy(a.table, a.tensors, a.count * sizeof(void*)); }

}  // namespace

FXLATHE_KERNEL(addresses, Args);

}  // namespace fxlathe::FXLATHE_ISA
