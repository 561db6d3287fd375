// Gathers each window that a convolution reads into a row: channel by channel, then tap by tap.
#include "attention/lanes.h"
#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// One of the three axes along which a window moves.
struct Axis {
  int64_t size, x_stride, places, taps, step, dilation, padding;
  FXLATHE_FIELDS(size, x_stride, places, taps, step, dilation, padding)
};

struct Args {
  const void* x;
  void* y;  // [batch][places][channels][taps]
  DType type;
  int64_t batch, batch_stride, channels, channel_stride;
  Axis axes[3];
  FXLATHE_FIELDS(x, y, type, batch, batch_stride, channels, channel_stride, axes)

  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t places() const { return axes[0].places * axes[1].places * axes[2].places; }
};

Needs needs(const Args& a, int) {
  return {a.batch * a.places() * a.channels * a.taps() >= 1 << 15, 8 * a.taps()};
}

struct Window {
  int64_t corner[3], offset;
  bool inside;  // Whether it reads no padding.
};

FXLATHE_INLINE Window window_at(const Args& a, const int64_t (&place)[3]) {
  Window window = {{}, 0, true};
  for (int d = 0; d < 3; ++d) {
    const Axis& axis = a.axes[d];
    const int64_t first = window.corner[d] = place[d] * axis.step - axis.padding;
    window.offset += first * axis.x_stride;
    window.inside &= first >= 0 && first + (axis.taps - 1) * axis.dilation < axis.size;
  }
  return window;
}

// Calls `body` with each tap's number, its offset from the corner and whether it is no padding.
FXLATHE_INLINE void for_taps(const Args& a, const int64_t (&corner)[3], auto&& body) {
  int64_t tap[3], number = 0;
  for (tap[0] = 0; tap[0] < a.axes[0].taps; ++tap[0])
    for (tap[1] = 0; tap[1] < a.axes[1].taps; ++tap[1])
      for (tap[2] = 0; tap[2] < a.axes[2].taps; ++tap[2]) {
        int64_t offset = 0;
        bool real = true;
        for (int d = 0; d < 3; ++d) {
          const int64_t reach = tap[d] * a.axes[d].dilation;
          offset += reach * a.axes[d].x_stride;
          real &= corner[d] + reach >= 0 && corner[d] + reach < a.axes[d].size;
        }
        body(number++, offset, real);
      }
}

// With the number of taps known, the compiler makes vector shuffles of this.
template <int kTaps, class T>
void interleave(const T* __restrict x, const int64_t* offsets, int64_t channels, T* __restrict y) {
  const T* taps[kTaps];
  for (int t = 0; t < kTaps; ++t) taps[t] = x + offsets[t];
  for (int64_t c = 0; c < channels; ++c)
    FXLATHE_UNROLL for (int t = 0; t < kTaps; ++t) y[c * kTaps + t] = taps[t][c];
}

template <class T>
void gather_one(const Args& a, const T* x, const Window& window, const int64_t* offsets, T* y) {
  const int64_t taps = a.taps(), channels = a.channels, step = a.channel_stride;
  if (!window.inside)
    return for_taps(a, window.corner, [&](int64_t t, int64_t offset, bool real) {
      for (int64_t c = 0; c < channels; ++c)
        y[c * taps + t] = real ? x[window.offset + offset + c * step] : T{};
    });
  x += window.offset;
  if (step == 1 && taps == 1) return interleave<1>(x, offsets, channels, y);
  if (step == 1 && taps == 2) return interleave<2>(x, offsets, channels, y);
  if (step == 1 && taps == 3) return interleave<3>(x, offsets, channels, y);
  if (step == 1 && taps == 4) return interleave<4>(x, offsets, channels, y);
  const int64_t run = a.axes[2].taps;
  const bool in_runs = run >= 4 && offsets[1] == 1;
  for (int64_t c = 0; c < channels; ++c, x += step, y += taps)
    if (in_runs)
      for (int64_t t = 0; t < taps; t += run)
        for (int64_t i = 0; i < run; i += 4) {
          const int64_t at = min(i, run - 4);  // The last four overlap those before.
          __builtin_memcpy(y + t + at, x + offsets[t] + at, 4 * sizeof(T));
        }
    else
      for (int64_t t = 0; t < taps; ++t) y[t] = x[offsets[t]];
}

// Of two vectors that overlap by one element, so that nothing past the last one is read.
constexpr int every_other(int lane) { return 2 * lane + (2 * lane >= kLanes); }

// For kLanes windows that lie kGap elements apart, so that a vector holds one column of them all.
template <int kGap, class T>
void gather_neighbours(const Args& a, const T* x, const int64_t* offsets, T* y) {
  const int64_t taps = a.taps(), width = a.channels * taps, step = a.channel_stride;
  for (int64_t first = 0, t = 0; first < width; first += kLanes) {
    F32 block[kLanes];
    FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i) {
      block[i] = load_floats(x + offsets[t]);
      if (kGap == 2) block[i] = shuffle<every_other>(block[i], load_floats(x + offsets[t] + kLanes - 1));
      if (first + i + 1 < width && ++t == taps) t = 0, x += step;
    }
    attention::transpose(block);
    FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i)
      store_floats(y + i * width + first, block[i], width - first);
  }
}

void run(const Args& a, Team& team) {
  int64_t* const offsets = as<int64_t>(team.own);
  for_taps(a, {0, 0, 0}, [&](int64_t t, int64_t offset, bool) { offsets[t] = offset; });
  const int64_t places = a.places(), tiles = ceil_div(places, kLanes), width = a.channels * a.taps();
  with_type(a.type, a.y, [&]<class T>(T* ys) {
    team.for_each(a.batch * tiles, [&](int64_t tile) {
      const int64_t sample = tile / tiles, first = tile % tiles * kLanes;
      const int64_t count = min(int64_t(kLanes), places - first), line = first / a.axes[2].places;
      int64_t place[3] = {line / a.axes[1].places, line % a.axes[1].places, first % a.axes[2].places};
      Window windows[kLanes];
      const int64_t gap = a.axes[2].step * a.axes[2].x_stride;
      bool even = count == kLanes;
      for (int i = 0; i < count; ++i) {
        windows[i] = window_at(a, place);
        even &= windows[i].inside && windows[i].offset == windows[0].offset + i * gap;
        for (int d = 2; d >= 0 && ++place[d] == a.axes[d].places; --d) place[d] = 0;
      }
      const T* const x = as<T>(a.x) + sample * a.batch_stride;
      T* const y = ys + (sample * places + first) * width;
      if (even && gap == 1) gather_neighbours<1>(a, x + windows[0].offset, offsets, y);
      else if (even && gap == 2) gather_neighbours<2>(a, x + windows[0].offset, offsets, y);
      else
        for (int i = 0; i < count; ++i) gather_one(a, x, windows[i], offsets, y + i * width);
    });
  });
}

}  // namespace

FXLATHE_KERNEL(windows, Args);

}  // namespace fxlathe::FXLATHE_ISA
