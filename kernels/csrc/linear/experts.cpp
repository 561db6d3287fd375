// Multiplies each row by the packed weight of its own expert, and reads no other expert.
//
// The picks come in any order. One thread groups them by expert. Threads then claim the groups, and
// each runs the linear kernel on its own.
#include <numeric>
#include <span>

#include "layer.h"
#include "routing/matrix.h"

namespace fxlathe::FXLATHE_BASE_ISA {
extern const Kernel float_linear_kernel, nuq_linear_kernel;
}

namespace fxlathe::FXLATHE_ISA {

extern const Kernel int_linear_kernel, grid_linear_kernel;

namespace {

// y[i] = (activation(x[j]) * factor[j]) W[e]^T + bias[e], where j = i / repeats and e = experts[i].
struct ExpertsArgs {
  Matrix x, factor;  // The factor's data may be null.
  Activation activation;
  int64_t rows, repeats;
  const int64_t* experts;  // A row with none in the stack gives zeros.
  Shape shape;
  const uint8_t* data;  // `count` weights of `outputs` rows, `bytes` apart.
  const uint8_t* const* table;  // Or, if that is null, where each of them lies.
  int64_t outputs, count, bytes;
  Matrix bias;
  char* y;
  DType type;
  FXLATHE_FIELDS(x, factor, activation, rows, repeats, experts, shape, data, table, outputs, count, bytes,
                 bias, y, type)
};

// Each block of an expert's rows reads all of its weight, which takes as long as summing this many.
constexpr int64_t kRowsPerRead = 8;
constexpr int64_t kFewestBlockRows = 4 * kRowsPerRead, kMostBlockRows = 192;
// Work is cut until each thread has this many items, so that a slow thread holds the others up little.
constexpr int64_t kItemsPerThread = 4;
// A smaller part of a weight is read in less time than its input takes to prepare.
constexpr int64_t kLeastPartBytes = 128 << 10;

const Kernel& linear_kernel(Format format) {
  if (is<IntegerFormat>(format)) return int_linear_kernel;
  if (is<GridFormat>(format)) return grid_linear_kernel;
  using namespace FXLATHE_BASE_ISA;
  return is<FloatFormat>(format) ? float_linear_kernel : nuq_linear_kernel;
}

bool is_zero(const Matrix& rows, int64_t row, int64_t cols) {
  for (int64_t k = 0; rows.data && k < cols; k += kLanes)
    if (any_bit((U32)abs(load_as(rows.type, rows.at(row), k, cols - k)))) return false;
  return true;
}

class Experts {
 public:
  explicit Experts(const ExpertsArgs& a) : a_(a) {}

  // More rows never need less memory.
  Needs needs() const {
    const int64_t shared = x_bytes_ + y_bytes_ + linear_.scratch;
    const bool parallel = a_.rows * a_.outputs * a_.shape.cols >= 1 << 17;
    return {parallel, own_bytes_ + shared, lists_bytes_ + shared};
  }

  void run(Team& team) {
    Lists& lists = *as<Lists>(team.scratch);
    order_ = as<int64_t>(&lists + 1);
    if (!team.once([&] { lists = find_blocks(team.size); })) return;
    team.for_ranges(a_.rows - lists.picked, ceil_div(1 << 14, max<int64_t>(y_row_, 1)), [&](Range rows) {
      for (int64_t at = lists.picked + rows.begin; at < lists.picked + rows.end; ++at)
        std::memset(a_.y + order_[at] * y_row_, 0, y_row_);
    });
    Team together{team.size, team.scratch + lists_bytes_, team.own, team.turn};
    for (const Block& block : lists.large) multiply(block, together);
    const int64_t parts = parts_for(lists.small.size(), team.size);
    team.for_each(lists.small.size() * parts, [&](int64_t item) {
      const Block block = lists.small[item / parts];
      const int part = item % parts, count = block.rows == 1 ? parts : 1;
      Turn turn(part, count);
      Team alone{1, team.own + own_bytes_, team.own, turn};
      if (part < count) multiply(block, alone);
    });
  }

 private:
  // Some of the rows of one expert, which are `order_[first]` and on.
  struct Block {
    int64_t expert, first, rows;
  };

  // A large block would keep the others waiting for one thread, and is done by all.
  struct Lists {
    std::span<Block> small, large;
    int64_t picked;  // The rows after these have no expert.
  };

  static int64_t cost(Block block) { return block.rows + kRowsPerRead; }

  // Into how many parts the weight of a lone row is cut, so that the items go evenly to the threads.
  int64_t parts_for(int64_t blocks, int64_t threads) const {
    if (threads == 1 || blocks == 0 || blocks >= 2 * kItemsPerThread * threads) return 1;
    const int64_t even = threads / std::gcd(blocks, threads);
    const int64_t more = min(ceil_div(kItemsPerThread * threads, blocks * even),
                             a_.bytes / (kLeastPartBytes * even));
    return even * max<int64_t>(more, 1);
  }

  // `count` for a row that gives zeros. Some models run every expert, on zeros unless it is picked.
  int64_t expert_of(int64_t row) const {
    const int64_t expert = a_.experts[row], source = row / a_.repeats, cols = a_.shape.cols;
    if (expert < 0 || expert >= a_.count) return a_.count;
    const bool zeros = !a_.bias.data && is_zero(a_.x, source, cols) && is_zero(a_.factor, source, cols);
    return zeros ? a_.count : expert;
  }

  // A counting sort.
  Lists find_blocks(int threads) const {
    int64_t *const experts = order_ + a_.rows, *const ends = experts + a_.rows;
    Block* const blocks = as<Block>(ends + a_.count + 1);
    std::fill_n(ends, a_.count + 1, 0);
    for (int64_t row = 0; row < a_.rows; ++row) ++ends[experts[row] = expert_of(row)];
    std::exclusive_scan(ends, ends + a_.count + 1, ends, int64_t{0});
    for (int64_t row = 0; row < a_.rows; ++row) order_[ends[experts[row]]++] = row;

    const int64_t picked = ends[a_.count - 1];
    const int64_t most = std::clamp(picked / (kItemsPerThread * threads), kFewestBlockRows, kMostBlockRows);
    int64_t count = 0;
    for (int64_t expert = 0, first = 0; first < picked; ++expert)
      for (int64_t rows; first < ends[expert]; first += rows) {
        const int64_t left = ends[expert] - first;
        rows = ceil_div(left, ceil_div(left, most));
        blocks[count++] = {expert, first, rows};
      }
    const int64_t total = std::transform_reduce(blocks, blocks + count, int64_t{0}, std::plus(), cost);
    const auto is_small = [&](Block b) { return b.rows == 1 || cost(b) * (2 * threads - 2) <= total; };
    Block* const large = std::partition(blocks, blocks + count, is_small);
    return {{blocks, large}, {large, blocks + count}, picked};
  }

  Weight weight(int64_t expert, void* y) const {
    return {a_.data ? a_.data + expert * a_.bytes : a_.table[expert], a_.outputs, a_.bias.at(expert), y};
  }

  LinearArgs layer(const void* x, int64_t rows, Weight weight) const {
    return {.x = x, .rows = rows, .x_stride = x_row_ / 4, .x_type = DType::kFloat32, .y_type = a_.type,
            .parameter_type = a_.bias.type, .shape = a_.shape, .weights = {weight}};
  }

  void read_input(int64_t row, float* to) const {
    const int64_t source = row / a_.repeats, cols = a_.shape.cols;
    const Matrix &x = a_.x, &factor = a_.factor;
    read_row(x.type, x.at(source), 0, cols, cols, to);
    if (a_.activation == Activation::kNone) return;
    const char* const factors = factor.at(source);
    for (int64_t k = 0; k < cols; k += kLanes) {
      const F32 value = activate(a_.activation, load<F32>(to + k));
      store(to + k, factors ? value * load_as(factor.type, factors, k, cols - k) : value);
    }
  }

  // For one row a linear kernel has a single phase, so the team may be given a part of it.
  void multiply(Block block, Team& team) const {
    const int64_t* const rows = order_ + block.first;
    char *const x = team.scratch, *const y = x + x_bytes_;
    Team inner{team.size, y + y_bytes_, team.own, team.turn};
    if (block.rows == 1) {
      const LinearArgs one = layer(x, 1, weight(block.expert, a_.y + *rows * y_row_));
      read_input(*rows, as<float>(x));
      return kernel_.run(&one, inner);
    }
    team.for_each(block.rows, [&](int64_t m) { read_input(rows[m], as<float>(x + m * x_row_)); });
    const LinearArgs all = layer(x, block.rows, weight(block.expert, y));
    kernel_.run(&all, inner);
    team.for_each(block.rows, [&](int64_t m) { std::memcpy(a_.y + rows[m] * y_row_, y + m * y_row_, y_row_); });
  }

  const ExpertsArgs& a_;
  const Kernel& kernel_ = linear_kernel(a_.shape.format);
  const int64_t most_rows_ = min(a_.rows, kMostBlockRows);
  const int64_t x_row_ = row_bytes(a_.shape.cols), y_row_ = a_.outputs * size_of(a_.type);
  const int64_t x_bytes_ = most_rows_ * x_row_, y_bytes_ = round_up(most_rows_ * y_row_, kCacheLine);
  const LinearArgs largest_ = layer(nullptr, most_rows_, {.rows = a_.outputs});
  const Needs linear_ = kernel_.needs(&largest_, 1);
  const int64_t own_bytes_ = round_up(linear_.own, kCacheLine);
  const int64_t lists_bytes_ =
      round_up(sizeof(Lists) + 8 * (2 * a_.rows + a_.count + 1) + sizeof(Block) * a_.rows, kCacheLine);
  int64_t* order_ = nullptr;
};

Needs needs(const ExpertsArgs& a, int) { return Experts(a).needs(); }

void run(const ExpertsArgs& a, Team& team) { Experts(a).run(team); }

// As `join_rows`.
bool join(ExpertsArgs& a, const ExpertsArgs& b) {
  ExpertsArgs next = a;
  next.rows = b.rows;
  for (Matrix* input : {&next.x, &next.factor}) input->data = input->at(a.rows / a.repeats);
  next.experts += a.rows;
  next.y += a.rows * a.outputs * size_of(a.type);
  if (std::memcmp(&next, &b, sizeof b)) return false;
  a.rows += b.rows;
  return true;
}

}  // namespace

FXLATHE_KERNEL(experts, ExpertsArgs);

}  // namespace fxlathe::FXLATHE_ISA
