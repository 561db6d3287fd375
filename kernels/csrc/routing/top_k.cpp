// The k first values of each row in sorted order, and their places.
#include "matrix.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// How equal values are ordered: as by torch's `topk` with and without `sorted`, or by their places.
FXLATHE_ENUM(Ties, kSorted, kUnsorted, kStable)

struct Args {
  Matrix x;
  int64_t rows, cols, k, largest;
  Ties ties;
  void* values;
  DType type;
  int64_t* places;
  FXLATHE_FIELDS(x, rows, cols, k, largest, ties, values, type, places)
};

// Each takes two passes over the row, so beyond this many a partition is quicker.
constexpr int64_t kMostBySearch = 32;
constexpr float kTaken = -__builtin_inff();

struct Entry {
  float value;
  int64_t place;
};

// Takes out one maximum after another. It gives up at a tie or a NaN.
bool search(const Args& a, const float* row, float* keys, int64_t* places) {
  const float sign = a.largest ? 1 : -1;
  I32 unordered = {};
  for (int64_t at = 0; at < a.cols; at += kLanes) {
    const F32 key = iota() + int32_t(at) < int32_t(a.cols) ? load<F32>(row + at) * sign : splat(kTaken);
    unordered |= key != key;
    store(keys + at, key);
  }
  if (any_bit((U32)unordered)) return false;
  float last = __builtin_nanf("");
  for (int64_t i = 0; i < min(a.k + 1, a.cols); ++i) {  // One more, for a tie at the end.
    F32 peaks = splat(kTaken);
    for (int64_t at = 0; at < a.cols; at += kLanes) peaks = max(peaks, load<F32>(keys + at));
    const float peak = reduce_max(peaks);
    if (peak == last || (peak == kTaken && i < a.k)) return false;
    if (i == a.k) break;
    I32 found = {};
    for (int64_t at = 0; at < a.cols; at += kLanes)
      found = load<F32>(keys + at) == peak ? iota() + int32_t(at) : found;
    keys[places[i] = reduce_max(found)] = kTaken;
    last = peak;
  }
  return true;
}

// With the calls that torch makes, since they decide which of equal values are picked.
void partition(const Args& a, const float* row, Entry* first, int64_t* places) {
  Entry *const middle = first + a.k, *const end = first + a.cols;
  for (int64_t at = 0; at < a.cols; ++at) first[at] = {row[at], at};
  const auto above = [](float x, float y) { return x > y || (x != x && y == y); };
  const auto before = [&](const Entry& x, const Entry& y) {
    if (a.ties == Ties::kStable && !above(x.value, y.value) && !above(y.value, x.value))
      return x.place < y.place;
    return a.largest ? above(x.value, y.value) : above(y.value, x.value);
  };
  if (a.k * 64 <= a.cols) {
    std::partial_sort(first, middle, end, before);
  } else {
    std::nth_element(first, middle - 1, end, before);
    if (a.ties != Ties::kUnsorted) std::sort(first, middle - 1, before);
  }
  for (int64_t i = 0; i < a.k; ++i) places[i] = first[i].place;
}

Needs needs(const Args& a, int) { return {a.rows * a.cols >= 1 << 12, 5 * row_bytes(a.cols)}; }

void run(const Args& a, Team& team) {
  float* const row = as<float>(team.own);
  void* const spare = team.own + row_bytes(a.cols);
  team.for_each(a.rows, [&](int64_t m) {
    int64_t* const places = a.places + m * a.k;
    read_row(a.x.type, a.x.at(m), 0, a.cols, a.cols, row);
    if (a.k > kMostBySearch || !search(a, row, as<float>(spare), places))
      partition(a, row, as<Entry>(spare), places);
    for (int64_t i = 0; i < a.k; ++i) store(as<float>(spare) + i, row[places[i]]);
    write_row(a.type, a.values, m * a.k, a.k, as<float>(spare));
  });
}

}  // namespace

FXLATHE_KERNEL(top_k, Args);

}  // namespace fxlathe::FXLATHE_ISA
