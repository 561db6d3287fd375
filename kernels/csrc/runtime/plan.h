// A run of kernel calls whose sizes and addresses are filled in when it is called.
#pragma once

#include <stdexcept>
#include <tuple>

#include "runtime.h"

namespace fxlathe {

FXLATHE_ENUM(Operation, kConstant, kSymbol, kAdd, kMultiply, kFloorDivide, kModulo, kMax, kMin, kAtMost)

class Plan {
 public:
  // A number: (operation, a, b), where a and b are the places of earlier numbers. For kConstant,
  // a is the number itself; for kSymbol, the symbol's place. kAtMost throws std::out_of_range if
  // the first is the larger.
  using Term = std::tuple<int64_t, int64_t, int64_t>;

  // An argument: (base, value). With kPlain, its bits are `value`. Otherwise `value` is a number's
  // place: the argument is that number, or that many bytes past a base. Bases are the addresses
  // that `run` is given, then the temporaries, then a word that a kernel sets to report a fault.
  using Slot = std::tuple<int64_t, int64_t>;
  static constexpr int64_t kPlain = -2, kNumber = -1;

  // A kernel's name and its arguments.
  using Step = std::tuple<std::string, std::vector<Slot>>;

  // `temporaries` are the places of their sizes in bytes.
  Plan(const std::string& isa, const std::vector<Term>& terms, const std::vector<Step>& steps,
       const std::vector<int64_t>& temporaries, int64_t address_count)
      : terms_(terms), temporaries_(temporaries), address_count_(address_count) {
    for (size_t i = 0; i < terms.size(); ++i) {
      const auto [operation, a, b] = terms[i];
      require(within(operation, size_t(kAtMost) + 1), "an unknown operation");
      require(Operation(operation) <= kSymbol || (within(a, i) && within(b, i)),
              "a number used too early");
    }
    for (const int64_t size : temporaries) require(within(size, terms.size()), "an unknown size");
    for (const auto& [name, slots] : steps) {
      const Kernel& kernel = find_kernel(isa, name);
      const std::vector<Kind> kinds = kinds_of(kernel.signature);
      require(slots.size() == kinds.size(), "a wrong number of arguments");
      entries_.push_back({&kernel, words_.size()});
      for (const Kind* kind = kinds.data(); const auto& [base, value] : slots) {
        if (*kind++ <= Kind::kWritten && (base != kPlain || value != 0))
          require(within(base, address_count + temporaries.size() + 1), "an unknown base");
        else
          require(base == kPlain || base == kNumber, "an address in place of a number");
        require(base == kPlain || within(value, terms.size()), "an unknown number");
        if (base != kPlain) patches_.push_back({int32_t(words_.size()), int32_t(base), int32_t(value)});
        words_.push_back(value);
      }
    }
  }

  std::vector<int64_t> evaluate(const std::vector<int64_t>& symbols) const {
    std::vector<int64_t> numbers(terms_.size());
    for (int64_t* next = numbers.data(); const auto& [code, a, b] : terms_)
      *next++ = Operation(code) == kConstant ? a
                : Operation(code) == kSymbol ? symbols.at(a)
                                             : apply(Operation(code), numbers[a], numbers[b]);
    return numbers;
  }

  // Runs the plan for the symbols and addresses of each of `runs`, call by call, and joins those
  // calls that a kernel can do as one. Returns the fault word. Several threads may do so at once.
  int64_t run(std::vector<std::tuple<std::vector<int64_t>, std::vector<uintptr_t>>> runs) const {
    std::vector<std::vector<int64_t>> numbers;
    for (const auto& [symbols, bases] : runs) {
      require(bases.size() == address_count_, "a wrong number of tensors");
      numbers.push_back(evaluate(symbols));
    }

    // The runs' parts of a temporary lie end to end, so that a kernel can take them as one.
    int64_t bytes = 0, fault = 0;
    for (const int64_t size : temporaries_) {
      for (size_t r = 0; r < runs.size(); bytes += numbers[r++][size])
        std::get<1>(runs[r]).push_back(bytes);
      bytes = round_up(bytes, kCacheLine);
    }
    thread_local Workspace workspace;
    const uintptr_t start = reinterpret_cast<uintptr_t>(workspace.reserve(bytes));

    thread_local std::vector<int64_t> words;
    words.clear();
    for (size_t r = 0; r < runs.size(); ++r) {
      std::vector<uintptr_t>& bases = std::get<1>(runs[r]);
      for (size_t i = address_count_; i < bases.size(); ++i) bases[i] += start;
      bases.push_back(reinterpret_cast<uintptr_t>(&fault));
      const auto own = words.insert(words.end(), words_.begin(), words_.end());
      for (const auto& [word, base, number] : patches_)
        own[word] = numbers[r][number] + (base < 0 ? 0 : bases[base]);
    }

    std::vector<Call> calls;
    calls.reserve(entries_.size() * runs.size());
    for (const auto& [kernel, first_word] : entries_) {
      int64_t* open = nullptr;
      for (size_t r = 0; r < runs.size(); ++r) {
        int64_t* const own = words.data() + r * words_.size() + first_word;
        if (open && kernel->join(open, own)) calls.back().lane = -1;
        else calls.push_back({kernel, open = own, int(r)});
      }
    }
    fxlathe::run(calls);
    workspace.trim(kKeptBytes);
    return fault;
  }

 private:
  using enum Operation;

  // Temporaries up to this size stay mapped between calls; faulting them in costs more than a step.
  static constexpr int64_t kKeptBytes = 128 << 20;

  static void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(std::string("a malformed plan: ") + what);
  }

  static bool within(int64_t place, size_t count) { return place >= 0 && size_t(place) < count; }

  static int64_t apply(Operation operation, int64_t a, int64_t b) {
    switch (operation) {
      case kAdd: return a + b;
      case kMultiply: return a * b;
      case kFloorDivide:
        require(b != 0, "division by zero");
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
      case kModulo: return a - apply(kFloorDivide, a, b) * b;
      case kMax: return std::max(a, b);
      case kMin: return std::min(a, b);
      default:
        if (a <= b) return a;
        throw std::out_of_range("the sizes " + std::to_string(a) + " and " + std::to_string(b) +
                                " of an op's operands, or of a cache, do not fit each other. Call the "
                                "model uncompiled to see which they are.");
    }
  }

  std::vector<Term> terms_;
  std::vector<int64_t> temporaries_, words_;
  size_t address_count_;
  std::vector<std::tuple<int32_t, int32_t, int32_t>> patches_;  // Word, base and number.
  std::vector<std::tuple<const Kernel*, size_t>> entries_;  // Each with its first word.
};

}  // namespace fxlathe
