// One suite runs over every back end. host.cpp or gpu.cpp says which ones a program has.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <string>
#include <vector>

#include "tokenyard/tokenyard.h"

namespace tokenyard::test {

struct Backend {
  std::string name;
  Device device;

  // NOLINTNEXTLINE(readability-identifier-naming): GoogleTest's name
  friend void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }
};

std::vector<Backend> backends();
/// Why this program's back ends cannot run here, or nothing.
std::string unavailable();
/// Memory that the host and the back ends can all use, aligned to 16 bytes.
void* allocate(size_t bytes);
void release(void* memory);
/// Waits for all queued work.
void synchronize();

class OnEachBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    const std::string reason = unavailable();
    if (reason.empty()) return;
    if (std::getenv("TOKENYARD_REQUIRE_GPU") != nullptr) FAIL() << reason;
    GTEST_SKIP() << reason;
  }

  static const Device& device() { return GetParam().device; }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define TOKENYARD_SUITE(Suite)                                     \
  using Suite = OnEachBackend;                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(backends()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tokenyard::test
