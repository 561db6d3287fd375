// Copies, arithmetic, activations and the rotary embedding, and the small ops that build masks.
// Floats in dense rows go a vector at a time. All else is slow, but keeps a step in one native call.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// Those up to kRotary have a vector form. Its inputs are x, cos and sin; those of kIndex are rows,
// columns and a table, whose first two strides count.
FXLATHE_ENUM(Op, kCopy, kActivate, kAdd, kSub, kMul, kDiv, kRotary, kLt, kLe, kGt, kGe, kEq, kNe,
             kAnd, kOr, kWhere, kCos, kSin, kArange, kIndex)

struct Input {
  const void* data;  // Null for a constant, which is `integer`, or if that is 0, `real`.
  Stored type;
  int64_t strides[4], integer;
  double real;
  FXLATHE_FIELDS(data, type, strides, integer, real)

  template <class T>
  T constant() const { return integer ? T(integer) : T(real); }
};

struct Args {
  Strided<void, Stored> y;
  Input inputs[3];
  Sizes sizes;
  Op op;
  Activation activation;
  int64_t in_integers;
  const int64_t* places;  // If not null, where along y's third dimension each row goes.
  int64_t limits[2];      // Of the places, or of a table's rows and columns.
  Fault fault;
  FXLATHE_FIELDS(y, inputs, sizes, op, activation, in_integers, places, limits, fault)
};

bool in_vectors(const Args& a) {
  const auto fits = [&](const auto& x) {
    return !x.data || (x.type <= Stored::kFloat16 && (x.strides[3] == 1 || a.sizes[3] <= 1));
  };
  const auto& [x, b, c] = a.inputs;
  return a.op <= Op::kRotary && !a.in_integers && fits(a.y) && fits(x) && fits(b) && fits(c);
}

template <bool kWholeFloats>
FXLATHE_INLINE void vector_row(const Args& a, Row index, int64_t y_at) {
  const int64_t cols = a.sizes[3];
  const int64_t starts[] = {start_of(a.inputs[0], index), start_of(a.inputs[1], index),
                            start_of(a.inputs[2], index)};
  const auto read = [&](int input, int64_t k, int64_t count) __attribute__((always_inline)) {
    const Input& x = a.inputs[input];
    if (!x.data) return splat(x.constant<float>());
    return kWholeFloats ? load<F32>(as<float>(x.data) + starts[input] + k)
                        : load_as(DType(x.type), x.data, starts[input] + k, count);
  };
  const auto write = [&](int64_t k, F32 value, int64_t count) {
    if (kWholeFloats) store(as<float>(a.y.data) + y_at + k, value);
    else store_as(DType(a.y.type), a.y.data, y_at + k, value, count);
  };
  if (a.op == Op::kRotary) {
    for (int64_t k = 0; k < cols / 2; k += kLanes) {
      const int64_t count = cols / 2 - k, j = cols / 2 + k;
      const F32 low = read(0, k, count), high = read(0, j, count);
      write(k, low * read(1, k, count) - high * read(2, k, count), count);
      write(j, high * read(1, j, count) + low * read(2, j, count), count);
    }
    return;
  }
  for (int64_t k = 0; k < cols; k += kLanes) {
    const F32 x = read(0, k, cols - k), other = read(1, k, cols - k);
    write(k,
          a.op <= Op::kActivate ? activate(a.activation, x)
          : a.op == Op::kAdd    ? x + other
          : a.op == Op::kSub    ? x - other
          : a.op == Op::kMul    ? x * other
                                : x / other,
          cols - k);
  }
}

template <class T>
void read(const Input& from, int64_t at, int count, T* to) {
  const int64_t step = from.strides[3];
  const auto copy = [&](auto* data) {
    for (int i = 0; i < count; ++i) to[i] = data[at + i * step];
  };
  if (!from.data) for (int i = 0; i < count; ++i) to[i] = from.constant<T>();
  else if (from.type == Stored::kInt64) copy(as<int64_t>(from.data));
  else if (from.type == Stored::kBool) copy(as<uint8_t>(from.data));
  else if (from.type == Stored::kFloat32) copy(as<float>(from.data));
  else
    for (int i = 0; i < count; ++i) to[i] = load_as(DType(from.type), from.data, at + i * step, 1)[0];
}

template <class T>
void write(const Strided<void, Stored>& to, int64_t at, int count, const T* from) {
  const int64_t step = to.strides[3];
  const auto copy = [&](auto* data) {
    for (int i = 0; i < count; ++i) data[at + i * step] = from[i];
  };
  if (to.type == Stored::kInt64) copy(as<int64_t>(to.data));
  else if (to.type == Stored::kBool) copy(as<bool>(to.data));
  else if (to.type == Stored::kFloat32) copy(as<float>(to.data));
  else
    for (int i = 0; i < count; ++i)
      store_as(DType(to.type), to.data, at + i * step, splat(float(from[i])), 1);
}

template <class T>
T look_up(const Args& a, int64_t row, int64_t column) {
  const Input& table = a.inputs[2];
  row += row < 0 ? a.limits[0] : 0;
  column += column < 0 ? a.limits[1] : 0;
  T value = 0;
  if (a.fault.check(row, a.limits[0]) && a.fault.check(column, a.limits[1]))
    read(table, row * table.strides[0] + column * table.strides[1], 1, &value);
  return value;
}

template <class T>
void compute(const Args& args, int64_t first, int count, T* a, const T* b, const T* c) {
  // Integers wrap around, as they do in torch.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto each = [&](auto&& value) { for (int i = 0; i < count; ++i) a[i] = value(i); };
  switch (args.op) {
    case Op::kAdd: return each([&](int i) { return Wrapping(a[i]) + Wrapping(b[i]); });
    case Op::kSub: return each([&](int i) { return Wrapping(a[i]) - Wrapping(b[i]); });
    case Op::kMul: return each([&](int i) { return Wrapping(a[i]) * Wrapping(b[i]); });
    case Op::kDiv: return each([&](int i) { return float(a[i]) / float(b[i]); });
    case Op::kLt: return each([&](int i) { return a[i] < b[i]; });
    case Op::kLe: return each([&](int i) { return a[i] <= b[i]; });
    case Op::kGt: return each([&](int i) { return a[i] > b[i]; });
    case Op::kGe: return each([&](int i) { return a[i] >= b[i]; });
    case Op::kEq: return each([&](int i) { return a[i] == b[i]; });
    case Op::kNe: return each([&](int i) { return a[i] != b[i]; });
    case Op::kAnd: return each([&](int i) { return (a[i] != 0) & (b[i] != 0); });
    case Op::kOr: return each([&](int i) { return (a[i] != 0) | (b[i] != 0); });
    case Op::kWhere: return each([&](int i) { return a[i] ? b[i] : c[i]; });
    case Op::kCos: return each([&](int i) { return __builtin_cosf(a[i]); });
    case Op::kSin: return each([&](int i) { return __builtin_sinf(a[i]); });
    case Op::kArange: return each([&](int i) { return a[i] + (first + i); });
    case Op::kIndex: return each([&](int i) { return look_up<T>(args, a[i], b[i]); });
    default: return;
  }
}

template <class T>
void scalar_row(const Args& a, Row index, int64_t y_at) {
  constexpr int kPiece = 64;
  for (int64_t first = 0; first < a.sizes[3]; first += kPiece) {
    const int count = min<int64_t>(kPiece, a.sizes[3] - first);
    T values[3][kPiece];
    for (int i = 0; i < (a.op == Op::kWhere ? 3 : 2); ++i)
      read(a.inputs[i], start_of(a.inputs[i], index) + first * a.inputs[i].strides[3], count, values[i]);
    compute(a, first, count, values[0], values[1], values[2]);
    write(a.y, y_at + first * a.y.strides[3], count, values[0]);
  }
}

Needs needs(const Args& a, int) {
  if (in_vectors(a)) return {worth_threads(a.sizes)};
  if (a.op == Op::kActivate || a.op == Op::kRotary)
    refuse("an activation or a rotary embedding takes floats in dense rows.");
  return {rows_of(a.sizes) * a.sizes[3] >= 1 << 13};
}

void run(const Args& shared, Team& team) {
  const Args a = shared;  // A local copy cannot alias the stores.
  const Input& x = a.inputs[0];
  const int64_t cols = a.sizes[3], width = size_of(DType(a.y.type));
  const bool vectors = in_vectors(a), copies = a.op <= Op::kActivate && a.activation == Activation::kNone;
  bool whole_floats = cols % (a.op == Op::kRotary ? 2 * kLanes : kLanes) == 0;
  for (const Stored type : {a.y.type, x.type, a.inputs[1].type, a.inputs[2].type})
    whole_floats &= type == Stored::kFloat32;
  for_rows(a.sizes, team, [&](Row index) {
    const int64_t place = a.places ? a.places[index.position] : index.position;
    if (a.places && !a.fault.check(place, a.limits[0])) return;
    const int64_t y_at = start_of(a.y, {index.batch, index.head, place});
    if (!vectors) (a.in_integers ? scalar_row<int64_t> : scalar_row<float>)(shared, index, y_at);
    else if (copies && x.data && x.type == a.y.type)
      __builtin_memcpy(as<char>(a.y.data) + y_at * width,
                       as<char>(x.data) + start_of(x, index) * width, cols * width);
    else if (whole_floats) vector_row<true>(a, index, y_at);
    else vector_row<false>(a, index, y_at);
  });
}

}  // namespace

FXLATHE_KERNEL(elementwise, Args);

}  // namespace fxlathe::FXLATHE_ISA
