// What a kernel is: a struct of 8-byte arguments, what it needs, and a body whose items threads
// claim. One calling convention serves Python, the tests' emulators and runs of kernels.
#pragma once

#include <algorithm>
#include <cstring>

#include "signature.h"

namespace fxlathe {

// The types of activations, and those with what else a cache, a mask or an index may be.
FXLATHE_ENUM(DType, kFloat32, kBfloat16, kFloat16)
FXLATHE_ENUM(Stored, kFloat32, kBfloat16, kFloat16, kInt8, kBool, kInt64)

constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t size_of(DType type) { return type == DType::kFloat32 ? 4 : 2; }
constexpr int64_t size_of(Stored type) {
  return type <= Stored::kFloat16 ? size_of(DType(type)) : type == Stored::kInt64 ? 8 : 1;
}

// How a running kernel reports an index out of range: it writes `code` to `word`, if there is one.
struct Fault {
  int64_t* word;
  int64_t code;
  FXLATHE_FIELDS(word, code)

  bool check(int64_t index, int64_t limit) const {
    const bool within = index >= 0 && index < limit;
    if (!within && word) __atomic_store_n(word, code, __ATOMIC_RELAXED);
    return within;
  }
};

// Throws std::invalid_argument.
[[noreturn]] void refuse(const char* reason);

struct Range {
  int64_t begin, end;
};

class Job;

// One thread's pass through a kernel's `run`, in which it does some items of one phase.
class Turn {
 public:
  // Does every phase whole. A kernel of a single phase may be given one of several parts of it.
  Turn(int part = 0, int parts = 1) : part_(part), parts_(parts) {}

 private:
  friend class Job;
  friend struct Team;
  static constexpr int kAll = -1;

  Range begin(int64_t count, int64_t grain);
  Range next();
  Range elements(Range items) const { return {items.begin * grain_, std::min(items.end * grain_, count_)}; }
  int64_t items() const { return ceil_div(count_, grain_); }
  bool saw_later_phase() const { return seen_ > wanted_ + 1; }

  int part_, parts_, wanted_ = kAll, seen_ = 0, owner_ = 0;
  int64_t count_ = 0, grain_ = 1, claimed_ = 0;
  Range first_ = {};
  Job* job_ = nullptr;
  uint64_t open_ = 0;
};

// The threads that run a kernel. Each `for_ranges`, `for_each` or `once` is a phase, which sees all
// that the earlier ones wrote. `run` is entered for one phase at a time, by any threads and any
// number of times, also just to count its items. So outside the bodies it does little, writes only
// `own`, and reads nothing that a body writes.
struct Team {
  const int size;
  // Memory for all threads, and for this pass. Both are aligned to a cache line, and not cleared.
  char *const scratch, *const own;
  Turn& turn;

  // Ranges are multiples of `grain`, the least that is worth a thread. A thread's tend to be adjacent.
  __attribute__((always_inline)) void for_ranges(int64_t count, int64_t grain, auto&& body) {
    for (Range range = turn.begin(count, grain); range.begin < range.end; range = turn.next()) body(range);
  }

  __attribute__((always_inline)) void for_each(int64_t count, auto&& body) {
    for (Range range = turn.begin(count, 1); range.begin < range.end; range = turn.next())
      for (int64_t item = range.begin; item < range.end; ++item) body(item);
  }

  // For what the later phases' counts depend on. Unless it returns true, `run` must return.
  bool once(auto&& body) {
    for_each(1, [&](int64_t) { body(); });
    if (turn.wanted_ == Turn::kAll || turn.seen_ <= turn.wanted_) return true;
    ++turn.seen_;
    return false;
  }
};

struct Needs {
  bool parallel;                 // If false, one thread does it all: others would cost more.
  int64_t own = 0, scratch = 0;  // Bytes, for a team of at most the given number of threads.
};

struct Kernel {
  Type signature;
  Needs (*needs)(const void* args, int threads);  // Comes first, and may refuse the arguments.
  void (*run)(const void* args, Team&);           // Must not throw or allocate.
  // Makes the first call do the second's work too, if it can with every result the same to the bit.
  bool (*join)(void* args, const void* other);
};

bool join(auto&, const auto&) { return false; }

}  // namespace fxlathe

// Ends NAME.cpp, inside namespace fxlathe::FXLATHE_ISA. That file defines
// `Needs needs(const Args&, int threads)` and `void run(const Args&, Team&)`, and may define
// `bool join(Args&, const Args&)`.
#define FXLATHE_KERNEL(name, Args)                                              \
  extern constexpr Kernel name##_kernel = {                                     \
      type_of<Args>(),                                                          \
      [](const void* a, int threads) { return needs(load<Args>(a), threads); }, \
      [](const void* a, Team& team) { run(load<Args>(a), team); },              \
      [](void* a, const void* b) {                                              \
        Args first = load<Args>(a);                                             \
        return join(first, load<Args>(b)) && (store(a, first), true);           \
      }}
