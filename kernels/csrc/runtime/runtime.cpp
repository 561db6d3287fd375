#include "runtime.h"

#include <sys/mman.h>

#include <cstdlib>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

// Written by CMake: `kListed`, with the name and the code of each kernel on each instruction set.
#include "kernel_list.inc"

namespace fxlathe {
namespace {

bool cpu_has(const std::string& isa) {
#if defined(__x86_64__)
  unsigned a, b, c, d;  // Older compilers' __builtin_cpu_supports does not know F16C.
  static const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (isa == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  static const bool vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  if (isa == "avx_vnni") return cpu_has("avx2") && vnni;
  if (isa == "avx512")
    return cpu_has("avx2") && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx512_vnni") return cpu_has("avx512") && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (isa == "neon_i8mm") return cpu_has("neon") && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "neon") return true;  // Every Mac with an Arm CPU has the dot products.
  int i8mm = 0;
  size_t size = sizeof i8mm;
  if (isa == "neon_i8mm") return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0) && i8mm;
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

}  // namespace fxlathe
