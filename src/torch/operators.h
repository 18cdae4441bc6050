#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace tokenyard::binding {

/// Which Python type a C++ exception becomes varies between torch's releases, so the text names it,
/// and python/tokenyard/_runtime/library.py reads that.
void with_named_errors(auto run) {
  try {
    run();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::string("ValueError: ") + error.what());
  } catch (const std::out_of_range& error) {
    throw std::out_of_range(std::string("IndexError: ") + error.what());
  }
}

/// This calls `Function` from torch's stack.
template <auto Function>
void boxed(StableIValue* stack, uint64_t num_arguments, uint64_t num_results) {
  with_named_errors([&] { TORCH_BOX(Function)(stack, num_arguments, num_results); });
}

struct Operator {
  const char* name;
  std::string signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

/// This defines each operator twice: as tokenyard::name, which gets its autograd rule from Python,
/// and as the overload tokenyard::name.bare, which eager calls use to skip that rule's cost. A file
/// calls this from its STABLE_TORCH_LIBRARY_FRAGMENT.
void define(torch::stable::detail::StableLibrary& library,
            std::initializer_list<Operator> operators);

}  // namespace tokenyard::binding
