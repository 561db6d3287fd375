// Finds the kernels that this CPU can run, and runs them.
#pragma once

#include <new>
#include <span>
#include <string>
#include <vector>

#include "kernel.h"

namespace fxlathe {

struct Call {
  const Kernel* kernel;
  const int64_t* words;
  // Calls in different lanes share no data. One in no lane, at -1, may share data with them all.
  int lane = 0;
};

// The instruction sets that are built in and that this CPU has, slowest first.
std::vector<std::string> available_isas();

// Throws std::invalid_argument for an unknown kernel or instruction set.
const Kernel& find_kernel(const std::string& isa, const std::string& name);

// Those of its words, in order.
std::vector<Kind> kinds_of(const Type& type);

// A block of memory that is kept from one use to the next, in large pages if it is large.
class Workspace {
 public:
  char* reserve(int64_t bytes);
  void trim(int64_t most);
  ~Workspace() { trim(0); }

 private:
  char* memory_ = nullptr;
  int64_t capacity_ = 0;
  std::align_val_t alignment_{};
};

// Teams are no larger than this, which is at first the number of CPUs that the process may use.
void set_largest_team(int threads);

// Takes the machine to be busy for so long from now, as it does when threads have lost their cores.
void assume_busy(double seconds);

// Ends the idle threads that work for the calling one.
void release_threads();

// Runs the calls in order, each seeing what the earlier ones wrote.
void run(std::span<const Call> calls);

}  // namespace fxlathe
