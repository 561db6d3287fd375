#include "runtime.h"

#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace fxlathe {

#define FXLATHE_LISTED(isa, built_for, name) \
  namespace built_for {                      \
  extern const Kernel name##_kernel;         \
  }
#include "kernel_list.inc"
#undef FXLATHE_LISTED

namespace {

struct Listed {
  const char *isa, *name;
  const Kernel* kernel;
};

const Listed kListed[] = {
#define FXLATHE_LISTED(isa, built_for, name) {#isa, #name, &built_for::name##_kernel},
#include "kernel_list.inc"
#undef FXLATHE_LISTED
};

const int kCpus = omp_get_num_procs();
std::atomic<int> largest_team{kCpus};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

char* Workspace::reserve(int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  trim(0);  // A larger block from an earlier call would hide an overrun.
#endif
  if (bytes <= capacity_) return memory_;
  trim(0);
  constexpr int64_t kLargePage = 2 << 20;
  const int64_t alignment = bytes >= kLargePage ? kLargePage : kCacheLine;
  bytes = round_up(bytes, alignment);
  memory_ = static_cast<char*>(std::aligned_alloc(alignment, bytes));
  if (!memory_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kLargePage) madvise(memory_, bytes, MADV_HUGEPAGE);
#endif
  capacity_ = bytes;
  return memory_;
}

void Workspace::trim(int64_t most) {
  if (capacity_ <= most) return;
  std::free(memory_);
  memory_ = nullptr;
  capacity_ = 0;
}

void Team::barrier() {
  // Long enough to cover uneven shares, short enough not to starve a thread that has no core.
  constexpr int kSpins = 200;
  const unsigned round = shared_.round.load(std::memory_order_relaxed);
  if (shared_.arrived.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    shared_.arrived.store(0, std::memory_order_relaxed);
    shared_.claimed.store(0, std::memory_order_relaxed);
    shared_.round.store(round + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; shared_.round.load(std::memory_order_acquire) == round;) {
    if (spins < kSpins) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

bool cpu_has(const std::string& isa) {
#if defined(FXLATHE_SIMDE)
  if (isa == "avx512" || isa == "avx512_vnni") return true;
#elif defined(__x86_64__)
  // Older compilers' __builtin_cpu_supports does not know F16C.
  static const bool f16c = [] {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  }();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") return avx512;
  if (isa == "avx512_vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "neon") return true;  // Every Mac with an Arm CPU has the dot products.
#endif
  return isa == "portable";
}

std::vector<std::string> available_isas() {
  std::vector<std::string> isas;
  for (const Listed& listed : kListed)
    if ((isas.empty() || isas.back() != listed.isa) && cpu_has(listed.isa))
      isas.push_back(listed.isa);
  return isas;
}

const Kernel& find_kernel(const std::string& isa, const std::string& name) {
  for (const Listed& listed : kListed)
    if (isa == listed.isa && name == listed.name && cpu_has(isa)) return *listed.kernel;
  throw std::invalid_argument("no kernel " + name + " for " + isa + " on this CPU");
}

std::vector<Kind> kinds_of(const Kernel& kernel) {
  struct : Describer {
    void word(const void*, Kind kind, const char*) override { kinds.push_back(kind); }
    std::vector<Kind> kinds;
  } words;
  kernel.describe(words);
  return words.kinds;
}

void refuse(const char* reason) { throw std::invalid_argument(reason); }

void set_largest_team(int threads) { largest_team = std::max(threads, 1); }

void release_threads() { omp_pause_resource_all(omp_pause_soft); }

void run(const Call* calls, int64_t count) {
  const int threads = omp_in_parallel() ? 1 : std::min<int>(omp_get_max_threads(), largest_team);
  Needs most{false, 0};
  for (int64_t i = 0; i < count; ++i) {
    const Needs needs = calls[i].kernel->needs(calls[i].arguments, threads);
    most = {most.parallel || needs.parallel, std::max(most.scratch, needs.scratch)};
  }
  thread_local Workspace workspace;  // Per caller, so that Python threads can run side by side.
  char* const scratch = workspace.reserve(most.scratch);
  Team::Shared shared;
  const auto run_as = [&](int rank, int size) {
    Team team(rank, size, shared, scratch);
    for (int64_t i = 0; i < count; ++i) {
      if (i && calls[i].waits) team.barrier();
      calls[i].kernel->run(calls[i].arguments, team);
    }
  };
  if (!most.parallel || threads == 1) return run_as(0, 1);
  // Threads without a CPU would make each barrier a context switch. They sit out, but still join the
  // region: OpenMP would end them for a smaller one, and start them again for torch's next op.
  // Those that a CPU quota leaves out do have a CPU, on which they would spin the quota away.
  const int region = omp_get_max_threads() > kCpus ? omp_get_max_threads() : threads;
#pragma omp parallel num_threads(region)
  if (omp_get_thread_num() < threads)
    run_as(omp_get_thread_num(), std::min(omp_get_num_threads(), threads));
}

}  // namespace fxlathe
