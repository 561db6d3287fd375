// Reads a buffer as several streams per thread, to measure the machine's bandwidth.
#include "vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const char* data;
  int64_t bytes, streams, prefetch_bytes;
  uint32_t* checksum;  // Keeps the reads from being optimised away.
  FXLATHE_FIELDS(data, bytes, streams, prefetch_bytes, checksum)
};

Needs needs(const Args&, int) { return {true}; }

void read_lines(const Args& a, Range lines) {
  const int64_t length = (lines.end - lines.begin) / a.streams * kCacheLine;
  const char* const first = a.data + lines.begin * kCacheLine;
  U32 sum = {};
  for (const char* top = first; top < first + length; top += kCacheLine)
    for (const char* at = top; at < first + a.streams * length; at += length) {
      if (a.prefetch_bytes) __builtin_prefetch(at + a.prefetch_bytes);
      for (int i = 0; i < kCacheLine; i += kVectorBytes) sum += load<U32>(at + i);
    }
  __atomic_fetch_add(a.checksum, reduce_sum(sum), __ATOMIC_RELAXED);
}

void run(const Args& a, Team& team) {
  const int64_t lines = a.bytes / kCacheLine;
  team.for_each(team.size, [&](int64_t part) {
    read_lines(a, {lines * part / team.size, lines * (part + 1) / team.size});
  });
}

}  // namespace

FXLATHE_KERNEL(read_memory, Args);

}  // namespace fxlathe::FXLATHE_ISA
