#include <algorithm>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "core/check.h"
#include "tokenyard/device.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace tokenyard {
namespace {

#ifdef _OPENMP
int default_threads() { return omp_get_max_threads(); }

template <class Task>
void run_tasks(int count, const Task& task) {
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int i = 0; i < count; ++i) task(i);
}
#else
int default_threads() { return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1); }

template <class Task>
void run_tasks(int count, const Task& task) {
  std::vector<std::thread> helpers;
  helpers.reserve(count);
  for (int i = 1; i < count; ++i) {
    try {
      helpers.emplace_back(task, i);
    } catch (const std::system_error&) {
      task(i);  // There are no more threads to be had.
    }
  }
  task(0);
  for (std::thread& helper : helpers) helper.join();
}
#endif

}  // namespace

ParallelFor threads(int num_threads) {
  detail::Check("threads").range("num_threads", num_threads);
  return [most = num_threads > 0 ? num_threads : default_threads()](int64_t count, int64_t grain,
                                                                    const RangeBody& body) {
    const auto tasks =
        static_cast<int>(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, most));
    const auto start = [&](int task) {
      return count / tasks * task + std::min<int64_t>(task, count % tasks);
    };
    std::vector<std::exception_ptr> errors(tasks);
    run_tasks(tasks, [&](int task) {
      try {
        body(start(task), start(task + 1));
      } catch (...) {
        errors[task] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  };
}

}  // namespace tokenyard
