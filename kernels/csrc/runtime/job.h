// Shares a run of calls among whichever threads have a core. A thread claims a few items of the open
// phase and counts them when they are done; the one that counts the last opens the next phase. So a
// thread holds the others up only while it holds items, and only then does it see the calls.
#pragma once

#include <atomic>
#include <chrono>
#include <span>
#include <vector>

#include "runtime.h"

namespace fxlathe {

using Clock = std::chrono::steady_clock;

// The calling thread's. Zero on Windows.
Clock::duration cpu_time();

// A call that threads share, or small calls with an item for each lane.
struct Stage {
  std::span<const Call> calls;
  int lanes = 0;
};

struct Work {
  std::span<const Stage> stages;
  char *scratch, *first_own;
  int64_t stride, own_bytes;  // A small call's scratch follows its thread's own memory.

  void run_alone(const Call& call, int rank) const;
};

class Job {
 public:
  // On a `busy` machine, threads offer their cores between items, and sleep in place of spinning.
  Job(int size, bool busy) : size_(size), busy_(busy), shares_(size) {}

  // Rank 0 calls this, and another time only when its `work` has returned.
  void start(const Work& work);

  // Returns when the work is done, with the time that it slept. It may be called late.
  Clock::duration work(int rank);

  // Takes part in one start after another, until `dismiss`.
  void serve(int rank);
  void dismiss();

  int size() const { return size_; }
  bool worn_out() const { return serial_of(open_.load()) >> 31; }

 private:
  friend class Turn;

  // The open phase's number and its count of items, or the same for the items taken from a share.
  using Ticket = uint64_t;
  static uint64_t serial_of(Ticket ticket) { return ticket >> 32; }
  static int64_t count_of(Ticket ticket) { return ticket & 0xffffffff; }

  struct alignas(2 * kCacheLine) Share {
    std::atomic<Ticket> taken{0};
  };

  Range claim(Ticket open, int owner);
  void take_part(Ticket open, int rank, int owner, Range first);
  void enter(Turn& turn, int rank, Range first) const;
  void open_from(size_t stage, int phase, int rank);
  void publish(int64_t count);
  Clock::duration finish_phase(Ticket open, int rank);
  Clock::duration await(Ticket open);

  const int size_;
  const bool busy_;
  std::vector<Share> shares_;
  Work work_{};
  std::atomic<bool> dismissed_{false};

  alignas(2 * kCacheLine) std::atomic<Ticket> open_{0};  // With no items between starts.
  size_t stage_ = 0;
  int phase_ = 0;
  std::atomic<uint32_t> bell_{0};  // Odd while a thread may be asleep.

  alignas(2 * kCacheLine) std::atomic<int64_t> unfinished_{0};
};

}  // namespace fxlathe
