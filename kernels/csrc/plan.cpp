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

int64_t apply(int64_t operation, int64_t a, int64_t b) {
  switch (operation) {
    case Plan::kAdd: return a + b;
    case Plan::kMultiply: return a * b;
    case Plan::kFloorDivide: return floor_divide(a, b);
    case Plan::kModulo: return a - floor_divide(a, b) * b;
    case Plan::kMax: return std::max(a, b);
    case Plan::kMin: return std::min(a, b);
    default: return at_most(a, b);
  }
}

}  // namespace

Plan::Plan(const std::string& isa, std::vector<Term> terms, const std::vector<Step>& steps,
           std::vector<int64_t> temporaries, int64_t address_count)
    : terms_(std::move(terms)), temporaries_(std::move(temporaries)), address_count_(address_count) {
  for (size_t i = 0; i < terms_.size(); ++i) {
    const auto [operation, a, b] = terms_[i];
    require(within(operation, kAtMost + 1), "an unknown operation");
    require(operation <= kSymbol || (within(a, i) && within(b, i)), "a number used too early");
  }
  for (const int64_t size : temporaries_) require(within(size, terms_.size()), "an unknown size");
  for (const auto& [name, waits, slots] : steps) {
    const Kernel& kernel = find_kernel(isa, name);
    require(slots.size() == std::strlen(kernel.signature), "a wrong number of arguments");
    entries_.push_back({&kernel, arguments_.size(), waits});
    const char* letter = kernel.signature;
    for (const auto& [base, value] : slots) {
      if (std::strchr("pw", *letter++) && (base != kPlain || value != 0))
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
    numbers.push_back(operation == kConstant ? a
                      : operation == kSymbol ? symbols.at(a)
                                             : apply(operation, numbers[a], numbers[b]));
  return numbers;
}

int64_t Plan::run(const std::vector<int64_t>& symbols, std::vector<uintptr_t> bases) const {
  require(bases.size() == address_count_, "a wrong number of tensors");
  const std::vector<int64_t> numbers = evaluate(symbols);

  thread_local Workspace workspace;
  int64_t bytes = 0, fault = 0;
  for (const int64_t size : temporaries_) bytes += round_up(numbers[size], kCacheLine);
  uintptr_t next = reinterpret_cast<uintptr_t>(workspace.reserve(bytes));
  for (const int64_t size : temporaries_) {
    bases.push_back(next);
    next += round_up(numbers[size], kCacheLine);
  }
  bases.push_back(reinterpret_cast<uintptr_t>(&fault));

  thread_local std::vector<Argument> arguments;
  arguments = arguments_;
  for (const Patch& patch : patches_)
    arguments[patch.argument].integer = numbers[patch.number] + (patch.base < 0 ? 0 : bases[patch.base]);
  std::vector<Call> calls;
  calls.reserve(entries_.size());
  for (const Entry& entry : entries_)
    calls.push_back({entry.kernel, arguments.data() + entry.first_argument, entry.waits});
  fxlathe::run(calls.data(), calls.size());
  workspace.trim(kKeptBytes);
  return fault;
}

}  // namespace fxlathe
