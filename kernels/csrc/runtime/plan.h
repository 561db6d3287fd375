// A run of kernel calls whose sizes and addresses are filled in when it is called.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "runtime.h"

namespace fxlathe {

FXLATHE_ENUM(Operation, kConstant, kSymbol, kAdd, kMultiply, kFloorDivide, kModulo, kMax, kMin, kAtMost)

class Plan {
 public:
  // A number: (operation, a, b), where a and b are the places of earlier numbers. For kConstant,
  // a is the number itself; for kSymbol, the symbol's place. kAtMost throws std::out_of_range if
  // the first is the larger.
  using Term = std::tuple<int64_t, int64_t, int64_t>;

  // An argument: (base, value). With kPlain, its bits are `value`. Otherwise `value` is a number's
  // place: the argument is that number, or that many bytes past a base. Bases are the addresses
  // that `run` is given, then the temporaries, then a word that a kernel sets to report a fault.
  using Slot = std::tuple<int64_t, int64_t>;
  static constexpr int64_t kPlain = -2, kNumber = -1;

  // A kernel's name, whether it waits for the calls before it, and its arguments.
  using Step = std::tuple<std::string, bool, std::vector<Slot>>;

  // `temporaries` are the places of their sizes in bytes.
  Plan(const std::string& isa, std::vector<Term> terms, const std::vector<Step>& steps,
       std::vector<int64_t> temporaries, int64_t address_count);

  std::vector<int64_t> evaluate(const std::vector<int64_t>& symbols) const;

  // One run's symbols and addresses.
  using Inputs = std::tuple<std::vector<int64_t>, std::vector<uintptr_t>>;

  // Runs the plan for each of `runs`, call by call, and joins those calls that a kernel can do as
  // one. Returns the fault word. Several threads may do so at once.
  int64_t run(std::vector<Inputs> runs) const;

 private:
  struct Patch {
    int32_t argument, base, number;
  };
  struct Entry {
    const Kernel* kernel;
    size_t first_argument;
    bool waits;
  };

  std::vector<Term> terms_;
  std::vector<int64_t> temporaries_;
  size_t address_count_;
  std::vector<Argument> arguments_;
  std::vector<Patch> patches_;
  std::vector<Entry> entries_;
};

}  // namespace fxlathe
