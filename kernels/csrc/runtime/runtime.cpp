#include "runtime.h"

#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif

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

#if defined(__x86_64__)
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(int leaf, int part) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system keeps across a switch of threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

bool cpu_has(const std::string& isa) {
#if defined(__x86_64__)
  // __builtin_cpu_supports needs a library that Clang does not link on Windows.
  static const Leaf basic(1, 0), extended(7, 0), later(7, 1);
  static const unsigned saved = basic.c & bit_OSXSAVE ? saved_registers() : 0;
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
  if (isa == "avx2")
    return all(saved, kYmm) && all(basic.c, bit_AVX | bit_FMA | bit_F16C) && all(extended.b, bit_AVX2);
  if (isa == "avx_vnni") return cpu_has("avx2") && extended.a >= 1 && all(later.a, bit_AVXVNNI);
  if (isa == "avx512")
    return cpu_has("avx2") && all(saved, kZmm) &&
           all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  if (isa == "avx512_vnni") return cpu_has("avx512") && all(extended.c, bit_AVX512VNNI);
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
  alignment_ = std::align_val_t(alignment);
  memory_ = static_cast<char*>(operator new(bytes, alignment_, std::nothrow));
  if (!memory_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kLargePage) madvise(memory_, bytes, MADV_HUGEPAGE);
#endif
  capacity_ = bytes;
  return memory_;
}

void Workspace::trim(int64_t most) {
  if (capacity_ <= most) return;
  operator delete(memory_, alignment_);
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
