#pragma once

#include "cpu/simd/products.h"
#include "cpu/simd/vector.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This brings a region to L2 in even steps, so that the memory works while products are taken.
class Fetcher {
 public:
  Fetcher(const Region& region, int steps)
      : region_(region),
        per_step_(multiples(region.rows * multiples(region.bytes, kCacheLine), steps)) {}

  [[gnu::always_inline]] void step() {
    for (int i = 0; i < per_step_ && region_.rows > 0; ++i) {
      prefetch<false>(region_.data, row_ + col_);
      col_ += kCacheLine;
      if (col_ < region_.bytes) continue;
      col_ = 0;
      row_ += region_.stride;
      --region_.rows;
    }
  }

 private:
  Region region_;
  int per_step_;
  int col_ = 0;
  int64_t row_ = 0;
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
