// The small ops that build masks and rotary tables, on tensors of any type and any strides. They are
// not quick, but keep a step within one native call.
#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

enum class Type : int64_t { kF32, kBF16, kF16, kInt64, kBool };

// As listed in generic.py.
enum class Op : int64_t {
  kCopy, kAdd, kSubtract, kMultiply, kLess, kLessEqual, kGreater, kGreaterEqual, kEqual, kNotEqual,
  kAnd, kOr, kWhere, kCos, kSin, kIota, kGather
};

struct Operand {
  void* data;  // Null for a constant, which is `integer` plus `real`.
  Type type;
  int64_t stride[4], integer;
  double real;
};

struct Args {
  Operand y, a, b, c;
  int64_t size[4];
  Op op;
  int64_t in_integers;
  // kGather reads c[a][b], where c has these sizes and its first two strides.
  int64_t limit[2];
  int64_t* fault;
  int64_t code;
};

constexpr int kPiece = 64;

template <class T>
void read(const Operand& from, int64_t at, int count, T* to) {
  const int64_t step = from.stride[3];
  const auto copy = [&](auto* data) {
    if (step == 1) for (int i = 0; i < count; ++i) to[i] = data[at + i];
    else for (int i = 0; i < count; ++i) to[i] = data[at + i * step];
  };
  if (!from.data) for (int i = 0; i < count; ++i) to[i] = T(from.integer) + T(from.real);
  else if (from.type == Type::kInt64) copy(static_cast<const int64_t*>(from.data));
  else if (from.type == Type::kBool) copy(static_cast<const uint8_t*>(from.data));
  else if (from.type == Type::kF32) copy(static_cast<const float*>(from.data));
  else for (int i = 0; i < count; ++i) to[i] = load_as(DType(from.type), from.data, at + i * step, 1)[0];
}

template <class T>
void write(const Operand& to, int64_t at, int count, const T* from) {
  const int64_t step = to.stride[3];
  const auto copy = [&](auto* data) {
    if (step == 1) for (int i = 0; i < count; ++i) data[at + i] = from[i];
    else for (int i = 0; i < count; ++i) data[at + i * step] = from[i];
  };
  if (to.type == Type::kInt64) copy(static_cast<int64_t*>(to.data));
  else if (to.type == Type::kBool) copy(static_cast<bool*>(to.data));
  else if (to.type == Type::kF32) copy(static_cast<float*>(to.data));
  else for (int i = 0; i < count; ++i) store_as(DType(to.type), to.data, at + i * step, splat(float(from[i])), 1);
}

template <class T>
T gather(const Args& args, int64_t row, int64_t column) {
  row += row < 0 ? args.limit[0] : 0;
  column += column < 0 ? args.limit[1] : 0;
  T value = 0;
  if (row < 0 || row >= args.limit[0] || column < 0 || column >= args.limit[1])
    __atomic_store_n(args.fault, args.code, __ATOMIC_RELAXED);
  else read(args.c, row * args.c.stride[0] + column * args.c.stride[1], 1, &value);
  return value;
}

template <class T>
void compute(const Args& args, int64_t first, int count, T* a, const T* b, const T* c) {
  // Integers wrap around, as they do in torch.
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const auto each = [&](auto&& value) { for (int i = 0; i < count; ++i) a[i] = value(i); };
  switch (args.op) {
    case Op::kCopy: return;
    case Op::kAdd: return each([&](int i) { return Wrapping(a[i]) + Wrapping(b[i]); });
    case Op::kSubtract: return each([&](int i) { return Wrapping(a[i]) - Wrapping(b[i]); });
    case Op::kMultiply: return each([&](int i) { return Wrapping(a[i]) * Wrapping(b[i]); });
    case Op::kLess: return each([&](int i) { return a[i] < b[i]; });
    case Op::kLessEqual: return each([&](int i) { return a[i] <= b[i]; });
    case Op::kGreater: return each([&](int i) { return a[i] > b[i]; });
    case Op::kGreaterEqual: return each([&](int i) { return a[i] >= b[i]; });
    case Op::kEqual: return each([&](int i) { return a[i] == b[i]; });
    case Op::kNotEqual: return each([&](int i) { return a[i] != b[i]; });
    case Op::kAnd: return each([&](int i) { return (a[i] != 0) & (b[i] != 0); });
    case Op::kOr: return each([&](int i) { return (a[i] != 0) | (b[i] != 0); });
    case Op::kWhere: return each([&](int i) { return a[i] ? b[i] : c[i]; });
    case Op::kCos: return each([&](int i) { return __builtin_cosf(a[i]); });
    case Op::kSin: return each([&](int i) { return __builtin_sinf(a[i]); });
    case Op::kIota: return each([&](int i) { return a[i] + (first + i); });
    case Op::kGather: return each([&](int i) { return gather<T>(args, a[i], b[i]); });
  }
}

template <class T>
void run_as(const Args& args, Team& team) {
  const Range mine = team.share(args.size[0] * args.size[1] * args.size[2]);
  for (int64_t row = mine.begin; row < mine.end; ++row)
    for (int64_t first = 0; first < args.size[3]; first += kPiece) {
      const int count = min<int64_t>(kPiece, args.size[3] - first);
      const int64_t outer = row / args.size[2];
      const auto at = [&](const Operand& x) {
        return outer / args.size[1] * x.stride[0] + outer % args.size[1] * x.stride[1] +
               row % args.size[2] * x.stride[2] + first * x.stride[3];
      };
      T a[kPiece], b[kPiece], c[kPiece];
      read(args.a, at(args.a), count, a);
      read(args.b, at(args.b), count, b);
      if (args.op == Op::kWhere) read(args.c, at(args.c), count, c);
      compute(args, first, count, a, b, c);
      write(args.y, at(args.y), count, a);
    }
}

Needs needs(const Args& a, int) { return {a.size[0] * a.size[1] * a.size[2] * a.size[3] >= 1 << 13, 0}; }

void run(const Args& a, Team& team) { a.in_integers ? run_as<int64_t>(a, team) : run_as<float>(a, team); }

}  // namespace

FXLATHE_KERNEL(generic, Args, "wiiiiiir" "piiiiiir" "piiiiiir" "piiiiiir" "iiii" "ii" "iiwi");

}  // namespace fxlathe::FXLATHE_ISA
