#include "job.h"

#include <time.h>

#include <algorithm>
#include <climits>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fxlathe {
namespace {

using namespace std::chrono_literals;

// Linux ends a used-up time slice when a thread asks for its CPU time, and otherwise at its next
// tick. So a thread that asks this often nearly always loses its core while it holds no items.
constexpr auto kOfferEvery = 100us;
thread_local Clock::time_point next_offer;

// Waking takes longer than most waits on an idle machine. On a busy one, spinning uses up the slice.
constexpr auto kIdleSpin = 2000us, kBusySpin = 50us;

// A claim is at least this part of a share.
constexpr int64_t kFinestCut = 32;

// A thread counts its items after finding this many shares empty, and looks at the rest as it waits.
constexpr int kNeighbours = 3;

void relax(int times) {
  while (times--) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// The library's waits yield first, which forfeits the slice, or take a lock that a sleeper may hold.
#ifdef __linux__
void sleep_on(std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr);
}
void wake_all(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX); }
#else
void sleep_on(std::atomic<uint32_t>& word, uint32_t value) { word.wait(value); }
void wake_all(std::atomic<uint32_t>& word) { word.notify_all(); }
#endif

}  // namespace

Clock::duration cpu_time() {
#ifdef _WIN32
  return {};
#else
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
#endif
}

Range Turn::begin(int64_t count, int64_t grain) {
  if (count <= 0) return {};
  if (wanted_ == kAll) return {count * part_ / parts_, count * (part_ + 1) / parts_};
  if (seen_++ != wanted_) return {};
  count_ = count;
  grain_ = std::max(grain, ceil_div(count, INT32_MAX));
  return elements(first_);
}

Range Turn::next() {
  if (!job_ || (job_->busy_ && Clock::now() >= next_offer)) return {};
  const int owners = std::min<int64_t>(job_->size_, Job::count_of(open_));
  for (int empty = 0; empty < std::min(kNeighbours, owners); ++empty, owner_ = (owner_ + 1) % owners)
    if (const Range items = job_->claim(open_, owner_); items.begin < items.end) {
      claimed_ += items.end - items.begin;
      return elements(items);
    }
  return {};
}

void Work::run_alone(const Call& call, int rank) const {
  char* const own = first_own + rank * stride;
  Turn all;
  Team alone{1, own + own_bytes, own, all};
  call.kernel->run(call.words, alone);
}

// Each thread has a share of neighbouring items, so that it reads memory in long streams and
// claims from a cache line of its own. Others claim there when they have run out.
Range Job::claim(Ticket open, int owner) {
  const int64_t count = count_of(open), owners = std::min<int64_t>(size_, count);
  const int64_t first = count * owner / owners, length = count * (owner + 1) / owners - first;
  std::atomic<Ticket>& share = shares_[owner].taken;
  for (Ticket seen = share.load(std::memory_order_relaxed); serial_of(seen) <= serial_of(open);) {
    const int64_t taken = serial_of(seen) == serial_of(open) ? count_of(seen) : 0, left = length - taken;
    if (left == 0) break;
    const int64_t items = std::clamp(busy_ ? 0 : left / 4, std::min(ceil_div(length, kFinestCut), left), left);
    if (share.compare_exchange_weak(seen, open - count + taken + items, std::memory_order_relaxed))
      return {first + taken, first + taken + items};
  }
  return {};
}

void Job::enter(Turn& turn, int rank, Range first) const {
  turn.wanted_ = phase_;
  turn.first_ = first;
  Team team{size_, work_.scratch, work_.first_own + rank * work_.stride, turn};
  const Stage& stage = work_.stages[stage_];
  if (!stage.lanes) return stage.calls[0].kernel->run(stage.calls[0].words, team);
  team.for_each(stage.lanes, [&](int64_t lane) {
    for (const Call& call : stage.calls)
      if (std::max(call.lane, 0) == lane) work_.run_alone(call, rank);
  });
}

void Job::take_part(Ticket open, int rank, int owner, Range first) {
  Turn turn;
  turn.job_ = this, turn.open_ = open, turn.owner_ = owner, turn.claimed_ = first.end - first.begin;
  enter(turn, rank, first);
  if (unfinished_.fetch_sub(turn.claimed_, std::memory_order_acq_rel) != turn.claimed_) return;
  if (turn.saw_later_phase()) open_from(stage_, phase_ + 1, rank);
  else open_from(stage_ + 1, 0, rank);
}

void Job::open_from(size_t stage, int phase, int rank) {
  for (stage_ = stage, phase_ = phase; stage_ < work_.stages.size();) {
    // A phase of one item is done on the spot.
    Turn turn;
    enter(turn, rank, {});
    if (turn.items() > 1) return publish(turn.items());
    if (turn.items() == 1) enter(turn = {}, rank, {0, 1});
    if (turn.saw_later_phase()) ++phase_;
    else ++stage_, phase_ = 0;
  }
  publish(0);
}

void Job::publish(int64_t count) {
  unfinished_.store(count, std::memory_order_relaxed);
  open_.store((serial_of(open_.load(std::memory_order_relaxed)) + 1) << 32 | count);
  if (uint32_t bell = bell_.load(); bell % 2 && bell_.compare_exchange_strong(bell, bell + 1)) wake_all(bell_);
}

Clock::duration Job::await(Ticket open) {
  const auto unchanged = [&] { return open_.load() == open; };
  for (Clock::time_point first{}; unchanged();) {
    for (int spins = 0; spins < 32; ++spins, relax(1))
      if (!unchanged()) return {};
    const Clock::time_point now = Clock::now();
    if (first == Clock::time_point{}) first = now;
    if (now - first < (busy_ ? kBusySpin : kIdleSpin)) continue;
    for (uint32_t bell; bell = bell_.fetch_or(1) | 1, unchanged();) sleep_on(bell_, bell);
    return Clock::now() - now;
  }
  return {};
}

Clock::duration Job::finish_phase(Ticket open, int rank) {
  const int owners = std::min<int64_t>(size_, count_of(open));
  // Small work is left to fewer threads, unless those do not come.
  if (rank >= owners) relax(busy_ ? 0 : 16);
  for (int i = 0; i < owners && open_.load(std::memory_order_relaxed) == open;) {
    if (busy_ && Clock::now() >= next_offer) {
      cpu_time();
      next_offer = Clock::now() + kOfferEvery;
    }
    const int owner = (rank + i) % owners;
    if (const Range first = claim(open, owner); first.begin < first.end) take_part(open, rank, owner, first);
    else ++i;
  }
  return await(open);
}

void Job::start(const Work& work) {
  work_ = work;
  open_from(0, 0, 0);
}

Clock::duration Job::work(int rank) {
  Clock::duration slept{};
  for (Ticket open; count_of(open = open_.load());) slept += finish_phase(open, rank);
  return slept;
}

void Job::serve(int rank) {
  for (Ticket open; open = open_.load(), !dismissed_;) finish_phase(open, rank);
}

void Job::dismiss() {
  dismissed_ = true;
  publish(0);
}

}  // namespace fxlathe
