// Finds threads for a run of calls. On an idle machine they are torch's, so that two pools do not
// spin on each other's cores. But OpenMP waits for every thread at a region's end, so on a busy
// machine they are helpers of our own, for which nobody waits.
#include <algorithm>
#include <memory>
#include <system_error>
#include <thread>

#include "job.h"
#include "openmp.h"

namespace fxlathe {
namespace {

using namespace std::chrono_literals;

// Windows counts a thread's CPU time in ticks of 16 ms, which cannot show a lost core. And a thread
// that ends there holds a lock that its helpers would need to end.
#ifdef _WIN32
constexpr bool kHasHelpers = false;
#else
constexpr bool kHasHelpers = true;
#endif

const int kCpus = omp_get_num_procs();
std::atomic<int> largest_team{kCpus};

// The machine is busy once threads have been without a core for kEnough, over and above one part in
// kTolerated of the time. Only OpenMP's threads are asked: helpers also lose their cores to those.
constexpr Clock::duration kEnough = 6ms, kLeastLoss = 500us, kBusyFor = 1000ms, kAskEvery = 1ms;
constexpr int kTolerated = 8;
std::atomic<Clock::time_point> busy_until, loss_forgotten_at;

void note_loss(Clock::duration lost, Clock::time_point now) {
  if (lost < kLeastLoss) return;
  loss_forgotten_at = std::max(loss_forgotten_at.load(), now) + kTolerated * lost;
  if (loss_forgotten_at.load() < now + kTolerated * kEnough) return;
  loss_forgotten_at = now;
  busy_until = std::max(busy_until.load(), now + kBusyFor);
}

void run_on_openmp(const Work& work, int threads, Clock::time_point start) {
  thread_local Clock::time_point asked;
  const bool asks = kHasHelpers && start >= asked + kAskEvery;
  if (asks) asked = start;
  Job job(threads, false);
  job.start(work);
  if (asks) start = Clock::now();
  // Threads without a CPU sit out, but still join the region: OpenMP would end them for a smaller
  // one, and start them again for torch's next op. Those that a CPU quota leaves out do have a CPU,
  // on which they would spin the quota away.
  const int region = omp_get_max_threads() > kCpus ? omp_get_max_threads() : threads;
#pragma omp parallel num_threads(region)
  if (const int rank = omp_get_thread_num(); rank < threads) {
    const Clock::duration before = asks ? cpu_time() : 0s, slept = job.work(rank);
    if (asks) {
      const Clock::duration ran = cpu_time() - before;
      const Clock::time_point now = Clock::now();
      // Over a long run, the tolerated part has been forgotten already.
      note_loss(now - start - ran - slept - (now - start) / kTolerated, now);
    }
  }
}

struct Helpers {
  Job job;
  std::vector<std::thread> threads;

  explicit Helpers(int size) : job(size, true) {
    try {
      for (int rank = 1; rank < size; ++rank) threads.emplace_back(&Job::serve, &job, rank);
    } catch (const std::system_error&) {  // Those that did start do the others' shares.
    }
  }

  ~Helpers() {
    job.dismiss();
    for (std::thread& thread : threads) thread.join();
  }
};

thread_local std::unique_ptr<Helpers> helpers;

void run_on_helpers(const Work& work, int threads) {
  if (!helpers || helpers->job.size() != threads || helpers->job.worn_out())
    helpers = std::make_unique<Helpers>(threads);
  helpers->job.start(work);
  helpers->job.work(0);
}

}  // namespace

void set_largest_team(int threads) { largest_team = std::max(threads, 1); }

void assume_busy(double seconds) {
  busy_until = Clock::now() + std::chrono::duration_cast<Clock::duration>(seconds * 1s);
}

void release_threads() {
  helpers.reset();
  omp_pause_resource_all(kOmpPauseSoft);
}

void run(std::span<const Call> calls) {
  const int threads = omp_in_parallel() ? 1 : std::min<int>(omp_get_max_threads(), largest_team);
  thread_local std::vector<Stage> stages;
  stages.clear();
  int64_t own = 0, scratch = 0, small_scratch = 0;
  bool shared = false;
  for (const Call& call : calls) {
    const Needs needs = call.kernel->needs(call.words, threads);
    const bool small = !needs.parallel || threads == 1;
    own = std::max(own, round_up(needs.own, kCacheLine));
    int64_t& most = small ? small_scratch : scratch;
    most = std::max(most, round_up(needs.scratch, kCacheLine));
    const bool follows = small && call.lane >= 0 && !stages.empty() && stages.back().lanes &&
                         stages.back().calls[0].lane >= 0;
    if (!follows) stages.push_back({{&call, 0}});
    Stage& stage = stages.back();
    stage.calls = {stage.calls.data(), &call + 1};
    if (small) stage.lanes = std::max({stage.lanes, call.lane + 1, 1});
    shared |= !small || (stage.lanes > 1 && threads > 1);
  }
  // A page apart, or one core's prefetcher would keep taking lines that its neighbour is writing.
  const int64_t stride = round_up(own + small_scratch, 4096) + 4096;
  thread_local Workspace workspace;  // Per caller, so that Python threads can run side by side.
  char* const memory = workspace.reserve(scratch + (threads - 1) * stride + own + small_scratch);
  const Work work{stages, memory, memory + scratch, stride, own};
  if (!shared) {
    for (const Call& call : calls) work.run_alone(call, 0);
    return;
  }
  // Helpers would inherit the one CPU that OpenMP has bound this thread to.
  const Clock::time_point now = Clock::now();
  const bool busy = kHasHelpers && now < busy_until.load();
  if (busy && omp_get_proc_bind() == kOmpProcBindFalse) run_on_helpers(work, threads);
  else run_on_openmp(work, threads, now);
}

}  // namespace fxlathe
