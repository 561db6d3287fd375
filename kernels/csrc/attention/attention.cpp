// out = softmax(mask(softcap(scale * q k^T) + bias)) v, by an online softmax over blocks of keys.
// What to skip and how to share the work is decided here, from the mask's data.
#include "decode.h"
#include "prefill.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

using namespace attention;

// Up to this many queries, each gets to the bit what it gets alone. Speculation relies on that.
constexpr int64_t kMostAlike = 16;

// Over a single block of keys, the decode path's steps across lanes are too large a share.
bool has_few_rows(const Args& a) {
  return a.alike || a.queries <= kMostAlike || (kLanes >= 16 && a.rows() <= 24 && a.keys > kBlock);
}

Needs needs(const Args& a, int threads) {
  const bool parallel = double(a.units()) * a.rows() * a.keys * (a.key_dim + a.value_dim) >= 1 << 17;
  return has_few_rows(a) ? decode::needs(a, parallel, threads) : prefill::needs(a, parallel);
}

void run(const Args& a, Team& team) {
  if (a.units() == 0 || a.rows() == 0) return;
  if (has_few_rows(a)) decode::run(a, team);
  else prefill::run(a, team);
}

}  // namespace

FXLATHE_KERNEL(attention, Args);

}  // namespace fxlathe::FXLATHE_ISA
