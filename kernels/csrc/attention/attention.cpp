// out = softmax(mask(softcap(scale * q k^T) + bias)) v, by an online softmax over blocks of keys.
// What to skip and how to share the work is decided here, from the mask's data.
#include "decode.h"
#include "prefill.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

using attention::Args;

// Over a single block of keys, the decode path's steps across lanes are too large a share.
bool has_few_rows(const Args& a) {
  return a.rows() <= (a.keys > attention::kBlock ? attention::decode::kMostRows : 10);
}

Needs needs(const Args& a, int threads) {
  attention::Arena arena;
  if (has_few_rows(a)) attention::decode::Memory(a, arena, 0, threads);
  else attention::prefill::Memory(a, arena, 0, threads);
  const double work = double(a.units()) * a.rows() * a.keys * (a.key_dim + a.value_dim);
  return {work >= 1 << 17, arena.used()};
}

void run(const Args& a, Team& team) {
  if (a.units() == 0 || a.rows() == 0) return;
  if (has_few_rows(a)) attention::decode::run(a, team);
  else attention::prefill::run(a, team);
}

}  // namespace

FXLATHE_KERNEL(attention, Args);

}  // namespace fxlathe::FXLATHE_ISA
