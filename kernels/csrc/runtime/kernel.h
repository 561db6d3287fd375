// What a kernel is: a struct of 8-byte arguments, what it needs, and a body that a team of threads
// runs together. One calling convention serves Python, the tests' emulators and runs of kernels.
#pragma once

#include <atomic>
#include <cstring>

#include "signature.h"

namespace fxlathe {

union Argument {
  void* pointer;
  int64_t integer;
  double real;
};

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

// One thread's view of the threads that run a kernel.
class Team {
 public:
  struct Shared {
    alignas(kCacheLine) std::atomic<int64_t> claimed{0};
    alignas(kCacheLine) std::atomic<int> arrived{0};
    alignas(kCacheLine) std::atomic<unsigned> round{0};
  };

  Team(int rank, int size, Shared& shared, char* scratch)
      : rank(rank), size(size), scratch(scratch), shared_(shared) {}

  const int rank, size;
  char* const scratch;  // The same for all threads, aligned to a cache line, not cleared.

  void barrier();

  // This thread's even, contiguous share of `count` items.
  Range share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }

  // Hands items out as threads come free. Needs a barrier before the next use in one kernel.
  template <class Body>
  void for_each(int64_t count, Body&& body) {
    for (int64_t item = rank; item < count;
         item = size + shared_.claimed.fetch_add(1, std::memory_order_relaxed))
      body(item);
  }

 private:
  Shared& shared_;
};

struct Needs {
  bool parallel;    // False where waking other threads would cost more than the work.
  int64_t scratch;  // Bytes, for a team of at most the given number of threads.
};

struct Kernel {
  void (*describe)(Describer&);
  Needs (*needs)(const Argument*, int threads);  // Comes first, and may refuse the arguments.
  void (*run)(const Argument*, Team&);  // Must not throw or allocate.
  // Makes the first call do the second's work too, if it can with every result the same to the bit.
  bool (*join)(Argument*, const Argument*);
};

template <class Args>
bool join(Args&, const Args&) {
  return false;
}

template <class Args>
Args arguments_as(const Argument* arguments) {
  Args args;
  std::memcpy(static_cast<void*>(&args), arguments, sizeof args);
  return args;
}

}  // namespace fxlathe

// Ends NAME.cpp, inside namespace fxlathe::FXLATHE_ISA. That file defines
// `Needs needs(const Args&, int threads)` and `void run(const Args&, Team&)`, and may define
// `bool join(Args&, const Args&)`.
#define FXLATHE_KERNEL(name, Args)                                                         \
  extern const Kernel name##_kernel = {                                                    \
      [](Describer& to) { describe(Args{}, to); },                                         \
      [](const Argument* a, int threads) { return needs(arguments_as<Args>(a), threads); }, \
      [](const Argument* a, Team& team) { run(arguments_as<Args>(a), team); },             \
      [](Argument* a, const Argument* b) {                                                 \
        Args first = arguments_as<Args>(a);                                                \
        return join(first, arguments_as<Args>(b)) && std::memcpy(a, &first, sizeof first); \
      }}
