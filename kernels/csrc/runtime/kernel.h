// What a kernel is: a struct of 8-byte arguments, what it needs, and a body that a team of threads
// runs together. One calling convention serves Python, the tests' emulators and runs of kernels.
#pragma once

#include <atomic>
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

// One thread's view of the threads that run a kernel.
struct Team {
  struct Counters {
    alignas(kCacheLine) std::atomic<int64_t> claimed{0};
    alignas(kCacheLine) std::atomic<int> arrived{0};
    alignas(kCacheLine) std::atomic<unsigned> round{0};
  };

  const int rank, size;
  // Memory for all threads, and for this one. Both are aligned to a cache line, and not cleared.
  char *const scratch, *const own;
  Counters& counters;

  void barrier();

  // This thread's even, contiguous share of `count` items.
  Range share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }

  // Hands items out as threads come free. Needs a barrier before the next use in one kernel.
  void for_each(int64_t count, auto&& body) {
    for (int64_t item = rank; item < count;
         item = size + counters.claimed.fetch_add(1, std::memory_order_relaxed))
      body(item);
  }
};

struct Needs {
  bool parallel;                 // False where waking other threads would cost more than the work.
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
