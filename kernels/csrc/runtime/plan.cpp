#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace fxlathe {
namespace {

// Temporaries up to this size stay mapped between calls; faulting them in costs more than a step.
constexpr int64_t kKeptBytes = 128 << 20;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a malformed plan: ") + what);
}

bool within(int64_t place, size_t count) { return place >= 0 && size_t(place) < count; }

int64_t floor_divide(int64_t a, int64_t b) {
  require(b != 0, "division by zero");
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t at_most(int64_t a, int64_t b) {
  if (a <= b) return a;
  throw std::out_of_range("the sizes " + std::to_string(a) + " and " + std::to_string(b) +
                          " of an attention's operands or cache do not fit each other. Call the "
                          "model uncompiled to see which they are.");
}

int64_t apply(Operation operation, int64_t a, int64_t b) {
  switch (operation) {
    case Operation::kAdd: return a + b;
    case Operation::kMultiply: return a * b;
    case Operation::kFloorDivide: return floor_divide(a, b);
    case Operation::kModulo: return a - floor_divide(a, b) * b;
    case Operation::kMax: return std::max(a, b);
    case Operation::kMin: return std::min(a, b);
    default: return at_most(a, b);
  }
}

}  // namespace

Plan::Plan(const std::string& isa, std::vector<Term> terms, const std::vector<Step>& steps,
           std::vector<int64_t> temporaries, int64_t address_count)
    : terms_(std::move(terms)), temporaries_(std::move(temporaries)), address_count_(address_count) {
  for (size_t i = 0; i < terms_.size(); ++i) {
    const auto [operation, a, b] = terms_[i];
    require(within(operation, size_t(Operation::kAtMost) + 1), "an unknown operation");
    require(Operation(operation) <= Operation::kSymbol || (within(a, i) && within(b, i)),
            "a number used too early");
  }
  for (const int64_t size : temporaries_) require(within(size, terms_.size()), "an unknown size");
  for (const auto& [name, waits, slots] : steps) {
    const Kernel& kernel = find_kernel(isa, name);
    const std::vector<Kind> kinds = kinds_of(kernel);
    require(slots.size() == kinds.size(), "a wrong number of arguments");
    entries_.push_back({&kernel, arguments_.size(), waits});
    const Kind* kind = kinds.data();
    for (const auto& [base, value] : slots) {
      if (*kind++ <= Kind::kWritten && (base != kPlain || value != 0))
        require(within(base, address_count_ + temporaries_.size() + 1), "an unknown base");
      else
        require(base == kPlain || base == kNumber, "an address in place of a number");
      if (base != kPlain) {
        require(within(value, terms_.size()), "an unknown number");
        patches_.push_back({int32_t(arguments_.size()), int32_t(base), int32_t(value)});
      }
      arguments_.emplace_back().integer = value;
    }
  }
}

std::vector<int64_t> Plan::evaluate(const std::vector<int64_t>& symbols) const {
  std::vector<int64_t> numbers;
  numbers.reserve(terms_.size());
  for (const auto& [operation, a, b] : terms_)
    numbers.push_back(Operation(operation) == Operation::kConstant ? a
                      : Operation(operation) == Operation::kSymbol
                          ? symbols.at(a)
                          : apply(Operation(operation), numbers[a], numbers[b]));
  return numbers;
}

int64_t Plan::run(std::vector<Inputs> runs) const {
  std::vector<std::vector<int64_t>> numbers;
  for (const auto& [symbols, bases] : runs) {
    require(bases.size() == address_count_, "a wrong number of tensors");
    numbers.push_back(evaluate(symbols));
  }

  // The runs' parts of a temporary lie end to end, so that a kernel can take them as one.
  int64_t bytes = 0, fault = 0;
  for (const int64_t size : temporaries_) {
    for (size_t r = 0; r < runs.size(); ++r) {
      std::get<1>(runs[r]).push_back(bytes);
      bytes += numbers[r][size];
    }
    bytes = round_up(bytes, kCacheLine);
  }
  thread_local Workspace workspace;
  const uintptr_t start = reinterpret_cast<uintptr_t>(workspace.reserve(bytes));

  thread_local std::vector<Argument> arguments;
  arguments.clear();
  for (size_t r = 0; r < runs.size(); ++r) {
    std::vector<uintptr_t>& bases = std::get<1>(runs[r]);
    for (size_t i = address_count_; i < bases.size(); ++i) bases[i] += start;
    bases.push_back(reinterpret_cast<uintptr_t>(&fault));
    const auto own = arguments.insert(arguments.end(), arguments_.begin(), arguments_.end());
    for (const auto& [argument, base, number] : patches_)
      own[argument].integer = numbers[r][number] + (base < 0 ? 0 : bases[base]);
  }

  std::vector<Call> calls;
  calls.reserve(entries_.size() * runs.size());
  for (const auto& [kernel, first_argument, waits] : entries_) {
    Argument* open = nullptr;
    for (size_t r = 0; r < runs.size(); ++r) {
      Argument* const own = arguments.data() + r * arguments_.size() + first_argument;
      if (open && kernel->join(open, own)) continue;
      // Runs write nothing that another reads, but for a kernel's scratch.
      calls.push_back({kernel, own, open ? kernel->needs(own, 1).scratch > 0 : waits});
      open = own;
    }
  }
  fxlathe::run(calls.data(), calls.size());
  workspace.trim(kKeptBytes);
  return fault;
}

}  // namespace fxlathe
