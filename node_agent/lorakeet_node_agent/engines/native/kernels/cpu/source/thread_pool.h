// A work-stealing thread pool, which runs the tasks of one phase after another.
//
// A phase ends when its tasks are done, and not when every thread has come, as with OpenMP. So a
// thread that loses its core to another process holds up the rest only if it is amid a task.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>

#include "simd.h"

class ThreadPool {
 public:
  explicit ThreadPool(int size) : workers(size) {
    for (Worker& worker : workers) {
      worker.pool = this;
      // If a thread cannot start, the others take its tasks.
      worker.has_thread =
          &worker != &workers[0] && !pthread_create(&worker.thread, 0, serve, &worker);
    }
  }

  ~ThreadPool() {
    is_closing = true;
    start_phase();
    for (Worker& worker : workers)
      if (worker.has_thread) pthread_join(worker.thread, nullptr);
  }

  long size() const { return workers.size(); }

  // Each thread gets a run of neighbouring tasks, and then steals from the ends of the others'.
  template <class Task>
  void run(long count, const Task& task) {
    if (count <= 1 || size() == 1) {
      for (long index = 0; index < count; index++) task(index);
      return;
    }
    context = &task;
    call = [](const void* task, long index) { (*static_cast<const Task*>(task))(index); };
    distribute(count);
  }

 private:
  static constexpr long SPINS_BEFORE_YIELDING = 200, NANOSECONDS_BEFORE_SLEEPING = 300'000;
  static constexpr uint64_t ONE_END = 1ull << 32;

  struct alignas(2 * CACHE_LINE) Worker {
    std::atomic<uint64_t> tasks{0};  // The upper half is the end, and the lower the next task.
    ThreadPool* pool;
    pthread_t thread;
    bool has_thread;
  };

  std::vector<Worker> workers;
  void (*call)(const void*, long);
  const void* context;
  std::atomic<long> phase{0}, unfinished{0}, sleepers{0};
  std::atomic<bool> is_closing{false};
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

  void distribute(long count) {
    unfinished = count;
    for (long i = 0; i < size(); i++)
      workers[i].tasks = count * (i + 1) / size() * ONE_END + count * i / size();
    start_phase();
    work(0);
    for (long spins = 0; unfinished; spins++) relax(spins);
  }

  void start_phase() {
    phase++;
    if (!sleepers) return;
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&lock);
  }

  // A late thread may take a task of a newer phase, so it reads `call` only once it has a task.
  void work(long me) {
    long done = 0;
    for (long distance = 0; distance < size(); distance++) {
      std::atomic<uint64_t>& tasks = workers[(me + distance) % size()].tasks;
      for (uint64_t seen = tasks; seen % ONE_END < seen / ONE_END;) {
        if (!tasks.compare_exchange_weak(seen, distance ? seen - ONE_END : seen + 1)) continue;
        call(context, distance ? seen / ONE_END - 1 : seen % ONE_END);
        done++;
        seen = tasks;
      }
    }
    if (done) unfinished -= done;
  }

  static void* serve(void* argument) {
    Worker* me = static_cast<Worker*>(argument);
    ThreadPool& pool = *me->pool;
    for (long seen = pool.phase; !pool.is_closing; seen = pool.next_phase(seen))
      pool.work(me - pool.workers.data());
    return nullptr;
  }

  long next_phase(long seen) {
    long started = nanoseconds();
    for (long spins = 0; phase == seen; spins++) {
      relax(spins);
      if (spins > SPINS_BEFORE_YIELDING && nanoseconds() - started > NANOSECONDS_BEFORE_SLEEPING) {
        pthread_mutex_lock(&lock);
        sleepers++;
        while (phase == seen) pthread_cond_wait(&wake, &lock);
        sleepers--;
        pthread_mutex_unlock(&lock);
      }
    }
    return phase;
  }

  static void relax(long spins) {
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  static long nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }
};
