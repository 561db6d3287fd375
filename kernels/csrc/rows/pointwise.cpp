// Interprets a short program on each tile of a tensor: arithmetic, casts, reductions and indexing.
// Its registers are whole tiles, so an instruction is decoded once for hundreds of elements.
// backends/plan/assignments.py writes the programs.
#include "functions.h"
#include "tiles.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// kLoad and kGather are followed by their strides, kCount by strides and a start, and kConstant by
// its bits. A comparison gives 0 or 1. kReduce gives each element of a row that row's result.
FXLATHE_ENUM(Op, kNone, kLoad, kGather, kCount, kConstant, kToReal, kToInteger, kRoundTo, kReduce,
             kCumsum, kAdd, kSub, kMul, kDiv, kMinimum, kMaximum, kLt, kLe, kEq, kNe, kWhere, kAnd,
             kOr, kXor, kPlace, kNeg, kAbs, kNearest, kSqrt, kPow, kExp, kExpm1, kLog, kLog1p, kTanh,
             kSigmoid, kErf, kSin, kCos, kSilu, kGelu, kGeluTanh)

struct Instruction {
  uint8_t op, integer, to, from[3];  // `integer` is for int64 in place of floats.
  uint16_t detail;  // An Element with an input's number above it, kReduce's Op, or kPlace's fault.
};

constexpr int kMostWords = 64;

struct Args {
  void* y;
  const void* inputs[8];
  int64_t* fault;
  Element type;
  int64_t rank, registers, length;
  int64_t whole_rows;   // Whether the program works along the last axis.
  Op fold;              // If not kNone, it combines the values along the first axis.
  int64_t places;       // If not negative, the register that has each value's offset in y.
  int64_t accumulates;  // With `places`: y gains the values.
  int64_t code[kMostWords];  // The sizes, y's strides, and instructions, the last of which gives y.
  FXLATHE_FIELDS(y, inputs, fault, type, rank, registers, length, whole_rows, fold, places, accumulates,
                 code)
};

// The offset of an index that is out of range. Sums of several stay negative.
constexpr int64_t kNowhere = -(int64_t(1) << 56);

template <class T>
constexpr bool kIsReal = std::is_same_v<T, float>;

// Integers wrap around, as they do in torch.
template <class T>
using Wrapping = std::conditional_t<kIsReal<T>, float, uint64_t>;

// These keep a NaN from either side.
FXLATHE_INLINE auto smaller(auto a, auto b) { return a != a ? a : min(a, b); }
FXLATHE_INLINE auto larger(auto a, auto b) { return a != a ? a : max(a, b); }

struct Operands {
  void* to;
  const void *a, *b, *c;
  int64_t count;

  template <class T>
  FXLATHE_INLINE void in_vectors(auto&& function) const {
    const auto [y, first, second, third, n] = *this;  // Copies cannot alias the stores.
    for (int64_t at = 0; at < n * int64_t(sizeof(T)); at += kVectorBytes) {
      const auto of = [at](const void* x) { return load<Vector<T>>(as<char>(x) + at); };
      store(as<char>(y) + at, function(of(first), of(second), of(third)));
    }
  }

  template <class To, class From = To>
  FXLATHE_INLINE void one_by_one(auto&& function) const {
    const auto [y, first, second, third, n] = *this;
    for (int64_t i = 0; i < n; ++i)
      as<To>(y)[i] = function(as<From>(first)[i], as<From>(second)[i], as<From>(third)[i]);
  }
};

void compute_real(Op op, const Operands& x) {
  const auto map = [&](auto&& function) __attribute__((always_inline)) {
    x.in_vectors<float>([&](F32 a, F32, F32) __attribute__((always_inline)) { return function(a); });
  };
  switch (op) {
    case Op::kDiv: return x.in_vectors<float>([](F32 a, F32 b, F32) { return a / b; });
    case Op::kNeg: return map([](F32 a) { return -a; });
    case Op::kAbs: return map([](F32 a) { return abs(a); });
    case Op::kNearest: return map([](F32 a) { return nearest(a); });
    case Op::kSqrt: return x.one_by_one<float>([](float a, float, float) { return __builtin_sqrtf(a); });
    case Op::kPow: return x.one_by_one<float>([](float a, float b, float) { return __builtin_powf(a, b); });
    case Op::kExp: return map([](F32 a) { return unbounded_exp(a); });
    case Op::kExpm1: return map([](F32 a) { return expm1(a); });
    case Op::kLog: return map([](F32 a) { return log(a); });
    case Op::kLog1p: return map([](F32 a) { return log1p(a); });
    case Op::kTanh: return map([](F32 a) { return tanh(a); });
    case Op::kSigmoid: return map([](F32 a) { return sigmoid(a); });
    case Op::kErf: return map([](F32 a) { return erf(a); });
    case Op::kSin: return map([](F32 a) { return sine<false>(a); });
    case Op::kCos: return map([](F32 a) { return sine<true>(a); });
    case Op::kSilu: return map([](F32 a) { return activate(Activation::kSilu, a); });
    case Op::kGelu: return map([](F32 a) { return activate(Activation::kGelu, a); });
    case Op::kGeluTanh: return map([](F32 a) { return activate(Activation::kGeluTanh, a); });
    case Op::kToReal: return x.one_by_one<float, int64_t>([](int64_t a, auto, auto) { return float(a); });
    default: return;
  }
}

void compute_integer(Op op, const Operands& x) {
  switch (op) {
    case Op::kAnd: return x.in_vectors<int64_t>([](auto a, auto b, auto) { return a & b; });
    case Op::kOr: return x.in_vectors<int64_t>([](auto a, auto b, auto) { return a | b; });
    case Op::kXor: return x.in_vectors<int64_t>([](auto a, auto b, auto) { return a ^ b; });
    case Op::kDiv:  // The two divisors that could trap multiply instead.
      return x.one_by_one<int64_t>([](int64_t a, int64_t b, auto) {
        return b == 0 || b == -1 ? int64_t(uint64_t(a) * b) : a / b;
      });
    case Op::kToInteger:
      return x.one_by_one<int64_t, float>([](float a, auto, auto) {
        return int64_t(__builtin_fabsf(a) < 0x1p63f ? a : -0x1p63f);
      });
    default: return;
  }
}

template <class T>
void compute(Op op, const Operands& x) {
  using V = Vector<T>;
  const V zero = {}, one = zero + 1;
  switch (op) {
    case Op::kAdd: return x.in_vectors<Wrapping<T>>([](auto a, auto b, auto) { return a + b; });
    case Op::kSub: return x.in_vectors<Wrapping<T>>([](auto a, auto b, auto) { return a - b; });
    case Op::kMul: return x.in_vectors<Wrapping<T>>([](auto a, auto b, auto) { return a * b; });
    case Op::kMinimum: return x.in_vectors<T>([](V a, V b, V) { return smaller(a, b); });
    case Op::kMaximum: return x.in_vectors<T>([](V a, V b, V) { return larger(a, b); });
    case Op::kLt: return x.in_vectors<T>([=](V a, V b, V) { return a < b ? one : zero; });
    case Op::kLe: return x.in_vectors<T>([=](V a, V b, V) { return a <= b ? one : zero; });
    case Op::kEq: return x.in_vectors<T>([=](V a, V b, V) { return a == b ? one : zero; });
    case Op::kNe: return x.in_vectors<T>([=](V a, V b, V) { return a != b ? one : zero; });
    case Op::kWhere: return x.in_vectors<T>([=](V a, V b, V c) { return a != zero ? b : c; });
    default: return kIsReal<T> ? compute_real(op, x) : compute_integer(op, x);
  }
}

void round_to(Element type, const Operands& x) {
  if (type == Element::kInt32) return x.one_by_one<int64_t>([](int64_t a, auto, auto) { return int32_t(a); });
  with_type(DType(type), x.to, [&]<class Narrow>(Narrow*) {
    x.in_vectors<float>([](F32 a, F32, F32) {
      Narrow rounded[kLanes];
      store_floats(rounded, a);
      return load_floats(rounded);
    });
  });
}

template <class T>
FXLATHE_INLINE T reduced(const T* row, int64_t cols, auto combine) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  T result = row[0];
  int64_t k = 1;
  if (cols >= 2 * kWidth) {  // Two chains, since each step waits for the one before.
    Vector<T> even = load<Vector<T>>(row), odd = load<Vector<T>>(row + kWidth);
    for (k = 2 * kWidth; k + 2 * kWidth <= cols; k += 2 * kWidth) {
      even = combine(even, load<Vector<T>>(row + k));
      odd = combine(odd, load<Vector<T>>(row + k + kWidth));
    }
    T lanes[kWidth];
    store(lanes, combine(even, odd));
    FXLATHE_UNROLL for (int half = kWidth / 2; half; half /= 2)
      FXLATHE_UNROLL for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
    result = lanes[0];
  }
  for (; k < cols; ++k) result = combine(result, row[k]);
  return result;
}

template <class T>
void along_rows(Op op, Op combine, const Tiles& tile, const T* from, T* to) {
  const int64_t cols = tile.cols;
  for (int64_t left = tile.rows; left; --left, from += cols, to += cols) {
    if (op == Op::kCumsum) {
      std::conditional_t<kIsReal<T>, double, uint64_t> sum = 0;  // As in torch.
      for (int64_t k = 0; k < cols; ++k) to[k] = sum += from[k];
    } else if (combine == Op::kAdd) {
      fill(to, cols, T(reduced(as<Wrapping<T>>(from), cols, [](auto a, auto b) { return a + b; })));
    } else if (combine == Op::kMaximum) {
      fill(to, cols, reduced(from, cols, [](auto a, auto b) { return larger(a, b); }));
    } else {
      fill(to, cols, reduced(from, cols, [](auto a, auto b) { return smaller(a, b); }));
    }
  }
}

int64_t register_bytes(const Args& a) {
  return round_up(8 * max(a.whole_rows ? a.code[a.rank - 1] : 0, Tiles::kElements), kCacheLine) + kCacheLine;
}

class Machine {
 public:
  Machine(const Args& a, char* memory) : a_(a), memory_(memory) {}

  void run(Team& team) {
    tile_.for_each(team, [&] { a_.type <= Element::kFloat16 ? run_tile<float>() : run_tile<int64_t>(); });
  }

 private:
  template <class T>
  void run_tile() {
    const Patch at = tile_.patch(a_.code + a_.rank);
    if (a_.fold != Op::kNone) {
      T* const total = as<T>(memory_ + a_.registers * register_bytes_);
      const int64_t count = tile_.rows * tile_.cols;
      __builtin_memcpy(total, evaluate(nullptr), count * sizeof(T));
      while (++tile_.index[0] < a_.code[0]) compute<T>(a_.fold, {total, total, evaluate(nullptr), total, count});
      tile_.index[0] = 0;
      return write(at, total);
    }
    const bool direct = a_.type == Element::kFloat32 && a_.places < 0 && tile_.is_dense(at);
    void* const y = direct ? as<float>(a_.y) + at.start : nullptr;
    if (const void* const values = evaluate(y); values != y) write(at, as<T>(values));
  }

  // The program's result for this tile. Arithmetic leaves it in `y`, if that is not null.
  const void* evaluate(void* y) {
    const void* result = nullptr;
    for (const int64_t *next = a_.code + 2 * a_.rank, *end = a_.code + a_.length; next < end;) {
      const auto now = load<Instruction>(next++);
      void* const to = y && next == end && Op(now.op) >= Op::kAdd ? y : memory_ + now.to * register_bytes_;
      result = now.integer ? execute(now, next, as<int64_t>(to)) : execute(now, next, as<float>(to));
      values_[now.to] = result;
    }
    return result;
  }

  template <class T>
  FXLATHE_INLINE const void* execute(Instruction now, const int64_t*& next, T* to) {
    const Op op = Op(now.op);
    const int64_t count = tile_.rows * tile_.cols;
    if (op <= Op::kCount) {
      const Patch at = tile_.patch(std::exchange(next, next + a_.rank));
      if (op == Op::kCount) return count_up(at, *next++, as<int64_t>(to));
      const int64_t* const places = op == Op::kGather ? as<int64_t>(values_[now.from[0]]) : nullptr;
      return read(Element(now.detail & 255), a_.inputs[now.detail >> 8], at, places, to);
    }
    if (op == Op::kConstant) return fill(to, count, load<T>(next++)), to;
    const Operands x{to, values_[now.from[0]], values_[now.from[1]], values_[now.from[2]], count};
    if (op == Op::kRoundTo) round_to(Element(now.detail), x);
    else if (op == Op::kReduce || op == Op::kCumsum) along_rows(op, Op(now.detail), tile_, as<T>(x.a), to);
    else if (op != Op::kPlace) compute<T>(op, x);
    else
      x.one_by_one<int64_t>([fault = Fault{a_.fault, now.detail}](int64_t index, int64_t size, int64_t stride) {
        return fault.check(index, size) ? index * stride : kNowhere;
      });
    return to;
  }

  const void* count_up(Patch at, int64_t first, int64_t* to) const {
    for_runs(tile_, at, nullptr, [&](int64_t start, int64_t into, int64_t count) {
      for (int64_t k = 0; k < count; ++k) to[into + k] = first + start + k * at.col_step;
    });
    return to;
  }

  template <class T>
  const void* read(Element type, const void* data, Patch at, const int64_t* places, T* to) const {
    if (type == Element::kFloat32 && !places && tile_.is_dense(at)) return as<float>(data) + at.start;
    if (places) fill(to, tile_.rows * tile_.cols, T(0));
    with_element<T>(type, data, [&](auto* from) {
      for_runs(tile_, at, places, [&](int64_t start, int64_t into, int64_t count) {
        read_run(from + start, count > 1 ? at.col_step : 1, count, to + into);
      });
    });
    return to;
  }

  template <class T>
  void write(Patch at, const T* values) const {
    const int64_t* const places = a_.places < 0 ? nullptr : as<int64_t>(values_[a_.places]);
    T* const sums = as<T>(memory_ + a_.registers * register_bytes_);
    with_element<T>(a_.type, a_.y, [&]<class To>(To* y) {
      if constexpr (kIsReal<T> != std::is_integral_v<To>)
        for_runs(tile_, at, places, [&](int64_t start, int64_t from, int64_t count) {
          if (a_.accumulates) {
            read_run(y + start, at.col_step, count, sums);
            for (int64_t k = 0; k < count; ++k) sums[k] = Wrapping<T>(sums[k]) + values[from + k];
          }
          write_run(y + start, at.col_step, count, a_.accumulates ? sums : values + from);
        });
    });
  }

  const Args& a_;
  char* const memory_;
  const int64_t register_bytes_ = register_bytes(a_);
  Tiles tile_{a_.code, a_.fold != Op::kNone, int(a_.rank), bool(a_.whole_rows)};
  const void* values_[kMostWords];  // Where each register's values are: a load may leave them in place.
};

Needs needs(const Args& a, int) {
  if (a.rank < 1 || a.rank > kMostAxes || a.length <= 2 * a.rank || a.length > kMostWords)
    refuse("a pointwise program has no instructions, or too many words or axes.");
  int64_t work = a.registers;
  for (int axis = 0; axis < a.rank; ++axis) work *= a.code[axis];
  // Indices may repeat, so one thread writes by them, in order.
  return {work >= 1 << 15 && a.places < 0, (a.registers + 1) * register_bytes(a)};
}

void run(const Args& a, Team& team) { Machine(a, team.own).run(team); }

}  // namespace

FXLATHE_KERNEL(pointwise, Args);

}  // namespace fxlathe::FXLATHE_ISA
