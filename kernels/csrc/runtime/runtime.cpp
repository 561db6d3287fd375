#include "runtime.h"

#include <omp.h>
#include <sys/mman.h>

#include <cstdlib>
#include <stdexcept>
#include <thread>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// Written by CMake: `kListed`, with the name and the code of each kernel on each instruction set.
#include "kernel_list.inc"

namespace fxlathe {
namespace {

const int kCpus = omp_get_num_procs();
std::atomic<int> largest_team{kCpus};

bool cpu_has(const std::string& isa) {
#if defined(__x86_64__)
  unsigned a, b, c, d;  // Older compilers' __builtin_cpu_supports does not know F16C.
  static const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (isa == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  if (isa == "avx512")
    return cpu_has("avx2") && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx512_vnni") return cpu_has("avx512") && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "neon") return true;  // Every Mac with an Arm CPU has the dot products.
#endif
  return isa == "portable";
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
  const unsigned round = counters.round.load(std::memory_order_relaxed);
  if (counters.arrived.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    counters.arrived.store(0, std::memory_order_relaxed);
    counters.claimed.store(0, std::memory_order_relaxed);
    counters.round.store(round + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; counters.round.load(std::memory_order_acquire) == round; ++spins) {
    if (spins >= kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#elif defined(__aarch64__)
    else asm volatile("yield");
#endif
  }
}

std::vector<std::string> available_isas() {
  std::vector<std::string> isas;
  for (const auto& listed : kListed)
    if ((isas.empty() || isas.back() != listed.isa) && cpu_has(listed.isa)) isas.push_back(listed.isa);
  return isas;
}

const Kernel& find_kernel(const std::string& isa, const std::string& name) {
  for (const auto& listed : kListed)
    if (isa == listed.isa && name == listed.name) return *listed.kernel;
  throw std::invalid_argument("no kernel " + name + " for " + isa);
}

std::vector<Kind> kinds_of(const Type& type) {
  std::vector<Kind> kinds(!type.count, type.kind);
  for (int i = 0; i < type.count; ++i)
    for (const Kind kind : kinds_of(type.part(i))) kinds.push_back(kind);
  return kinds;
}

void refuse(const char* reason) { throw std::invalid_argument(reason); }

void set_largest_team(int threads) { largest_team = std::max(threads, 1); }

void run(std::span<const Call> calls) {
  const int threads = omp_in_parallel() ? 1 : std::min<int>(omp_get_max_threads(), largest_team);
  Needs most{false};
  int64_t solo_scratch = 0;
  for (const Call& call : calls) {
    const auto [parallel, own, scratch] = call.kernel->needs(call.words, threads);
    most = {most.parallel || parallel, std::max(most.own, own), std::max(most.scratch, scratch)};
    if (call.solo >= 0) solo_scratch = std::max(solo_scratch, scratch);
  }
  // A page apart, or one core's prefetcher would keep taking lines that its neighbour is writing.
  const int64_t first_own = round_up(most.scratch, kCacheLine);
  const int64_t own = round_up(most.own, kCacheLine);
  const int64_t stride = round_up(own + solo_scratch, 4096) + 4096;
  thread_local Workspace workspace;  // Per caller, so that Python threads can run side by side.
  char* const scratch = workspace.reserve(first_own + (threads - 1) * stride + own + solo_scratch);
  Team::Counters counters;
  const auto run_as = [&](int rank, int size) {
    Team team{rank, size, scratch, scratch + first_own + rank * stride, counters};
    for (const Call& call : calls) {
      if (call.waits && &call != calls.data()) team.barrier();
      if (call.solo < 0) {
        call.kernel->run(call.words, team);
      } else if (call.solo % size == rank) {
        Team::Counters unshared;
        Team alone{0, 1, team.own + own, team.own, unshared};
        call.kernel->run(call.words, alone);
      }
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
