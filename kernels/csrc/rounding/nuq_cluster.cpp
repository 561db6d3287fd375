// Optimal 1-D clustering of groups of 256 values into 16, rounded step for step as gemma.cpp does.
//
// best[l][k], the least error of sorted values 0..l in k + 1 clusters, is the minimum over j of
// best[j - 1][k - 1] + cost(j, l). Lanes run over k, so each cost is computed once and the table
// stays in the first-level cache. Only the 16 choices on the way back need their j.
#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

constexpr int kGroup = 256, kClusters = 16;

struct Args {
  const float* x;    // [groups][256], finite.
  float* centres;    // [groups][16]
  uint8_t* nibbles;  // [groups][128]
  int64_t groups;
  int64_t interleaved;  // The arithmetic of 2025 in place of that of 2024.
  FXLATHE_FIELDS(x, centres, nibbles, groups, interleaved)
};

// mul_add may round twice, and the bytes must be the same everywhere.
FXLATHE_INLINE F32 fused(F32 a, F32 b, F32 c) {
#if defined(FXLATHE_X86) || defined(FXLATHE_NEON)
  return mul_add(a, b, c);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

class alignas(kCacheLine) Clustering {
 public:
  explicit Clustering(bool interleaved) : interleaved_(interleaved) {
    for (int i = 0; i < kGroup + kLanes; ++i) reciprocals_[i] = 1.f / max(kGroup - i, 1);
  }

  void encode(const float* x, float* centres, uint8_t* nibbles) {
    sort(x);
    accumulate(x);
    for (int last = 0; last < kGroup; ++last) extend(last);
    uint8_t cluster_at[kGroup];
    std::memset(centres, 0, kClusters * sizeof(float));
    for (int k = kClusters - 1, last = kGroup - 1; last >= 0; --k) {
      const int first = start_of_last_cluster(k, last), count = last - first + 1;
      centres[k] = interleaved_ ? float((wide_sums_[last + 1] - wide_sums_[first]) / count)
                                : (sums_[last + 1] - sums_[first]) / float(count);
      for (int i = first; i <= last; ++i) cluster_at[order_[i]] = uint8_t(k);
      last = first - 1;
    }
    for (int i = 0; i < kGroup / 2; ++i) nibbles[i] = cluster_at[2 * i] | cluster_at[2 * i + 1] << 4;
  }

 private:
  // With its position in the low byte every key differs, so its rank is the count of smaller ones.
  void sort(const float* x) {
    int32_t keys[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const int32_t bits = (load<int32_t>(x + i) & ~0xff) | i;
      keys[i] = bits < 0 ? bits ^ 0x7fffffff : bits;
    }
    for (int i = 0; i < kGroup; i += kLanes) {
      const I32 these = load<I32>(keys + i);
      I32 ranks = {};
      for (const int32_t key : keys) ranks -= key < these;
      for (int lane = 0; lane < kLanes; ++lane) order_[ranks[lane]] = uint8_t(i + lane);
    }
  }

  void accumulate(const float* x) {
    double wide_squares = 0;
    for (int i = 0; i < kGroup; ++i) {
      const int32_t bits = load<int32_t>(x + order_[i]) & ~0xff;
      const float value = load<float>(&bits);
      wide_sums_[i + 1] = wide_sums_[i] + value;
      wide_squares += double(value) * value;
      sums_[i + 1] = interleaved_ ? float(wide_sums_[i + 1]) : sums_[i] + value;
      squares_[i + 1] = interleaved_ ? float(wide_squares) : __builtin_fmaf(value, value, squares_[i]);
    }
  }

  // costs_[j] becomes the squared error of the cluster j..last.
  void compute_costs(int last) {
    for (int j = 0; j <= last; j += kLanes) {
      const F32 n = to_float(last + 1 - j - iota());
      const F32 s = sums_[last + 1] - load<F32>(sums_ + j);
      const F32 t = squares_[last + 1] - load<F32>(squares_ + j);
      const F32 mean = s * load<F32>(reciprocals_ + kGroup - (last + 1 - j));
      store(costs_ + j, interleaved_ ? max(fused(mean, fused(mean, n, -2.f * s), t), F32{})
                                     : fused(-2.f * mean, s, fused(n, mean * mean, t)));
    }
  }

  void extend(int last) {
    // Independent chains, to hide the latency of the minimum.
    constexpr int kVectors = kClusters / kLanes, kChains = 8 / kVectors;
    compute_costs(last);
    F32 least[kChains][kVectors];
    for (auto& chain : least)
      for (F32& vector : chain) vector = splat(costs_[0]);
    const auto consider = [&](F32* chain, int j) {
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
        chain[v] = min(load<F32>(best_[j - 1] + v * kLanes) + costs_[j], chain[v]);
    };
    int j = 1;
    for (; j + kChains <= last + 1; j += kChains)
      FXLATHE_UNROLL for (int c = 0; c < kChains; ++c) consider(least[c], j + c);
    for (; j <= last; ++j) consider(least[0], j);
    float one_more[kClusters];
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      FXLATHE_UNROLL for (int c = 1; c < kChains; ++c) least[0][v] = min(least[0][v], least[c][v]);
      store(one_more + v * kLanes, least[0][v]);
    }
    float* const best = best_[last];
    best[0] = costs_[0];
    for (int k = 1; k < kClusters; ++k)
      best[k] = interleaved_ ? min(one_more[k - 1], best[k - 1]) : one_more[k - 1];
  }

  // Of equally good choices gemma.cpp keeps the one that it met first.
  int start_of_last_cluster(int k, int last) {
    const float* const best = best_[last];
    while (interleaved_ && k > 0 && best[k] == best[k - 1]) --k;
    if (k == 0 || best[k] == best[0]) return 0;
    compute_costs(last);
    for (int j = 1; j <= last; ++j)
      if (best_[j - 1][k - 1] + costs_[j] == best[k]) return j;
    return 0;
  }

  float best_[kGroup][kClusters];
  float costs_[kGroup];
  float reciprocals_[kGroup + kLanes];  // Of 256, 255, ...
  float sums_[kGroup + 1] = {}, squares_[kGroup + 1] = {};
  double wide_sums_[kGroup + 1] = {};
  uint8_t order_[kGroup];
  const bool interleaved_;
};

Needs needs(const Args& a, int) { return {a.groups >= 4}; }

void run(const Args& a, Team& team) {
  Clustering clustering(a.interleaved);
  team.for_each(a.groups, [&](int64_t g) {
    clustering.encode(a.x + g * kGroup, a.centres + g * kClusters, a.nibbles + g * kGroup / 2);
  });
}

}  // namespace

FXLATHE_KERNEL(nuq_cluster, Args);

}  // namespace fxlathe::FXLATHE_ISA
