// Threads, without the compiler's OpenMP, which Apple's clang lacks.
//
// The loader hands over the OpenMP runtime that torch uses, so that both share one set of threads.
// Without one, each region starts threads of its own.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace seg {

// GOMP_parallel, GOMP_barrier, omp_get_thread_num and omp_get_num_threads. LLVM's runtime has them as well as GNU's.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_number)();
  int (*thread_count)();
};

inline OpenMp openmp{};

SEG_EXPORT __attribute__((used)) inline void seg_use_openmp(const OpenMp* runtime) { openmp = *runtime; }

class Barrier {
 public:
  void wait(int threads) {
    std::unique_lock<std::mutex> lock(mutex_);
    const Index round = arrivals_++ / threads;
    if (arrivals_ % threads == 0) return all_arrived_.notify_all();
    all_arrived_.wait(lock, [&] { return arrivals_ / threads > round; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable all_arrived_;
  Index arrivals_ = 0;
};

struct Share {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Threads that work on the same data. Shares are fixed, so sums repeat exactly from run to run.
struct Team {
  int member = 0, size = 1;
  Barrier* barrier = nullptr;  // null among OpenMP's threads

  static Team everyone();
  Share share(Index count) const { return {count * member / size, count * (member + 1) / size}; }
  void wait() const {
    if (size > 1) barrier ? barrier->wait(size) : openmp.barrier();
  }
};

inline thread_local Team current_team;

inline Team Team::everyone() { return current_team; }

inline void run_team(int threads, void (*body)(void*), void* data) {
  const auto run = [&](Team team) { current_team = team, body(data); };
  if (threads <= 1) return run(Team{});
  if (openmp.parallel) {
    const auto enter = [](void* work) {
      (*static_cast<decltype(&run)>(work))(Team{openmp.thread_number(), openmp.thread_count()});
    };
    return openmp.parallel(enter, const_cast<void*>(static_cast<const void*>(&run)), threads, 0);
  }
  Barrier barrier;
  std::vector<std::thread> others;
  for (int member = 1; member < threads; ++member) others.emplace_back(run, Team{member, threads, &barrier});
  run(Team{0, threads, &barrier});
  for (std::thread& other : others) other.join();
}

// Calls body() on up to that many threads, which are then Team::everyone().
template <class Body> void in_parallel(Index threads, Body body) {
  run_team(int(threads), [](void* data) { (*static_cast<Body*>(data))(); }, &body);
}

}  // namespace seg
