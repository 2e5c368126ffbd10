// How the tests of the CPU backend compare results.
#pragma once

#include <omp.h>

#include "cpu/machine.h"
#include "random_call.h"

// An emulated processor has time for only some of the random calls.
#ifndef FOVEAL_SEED_STEP
#define FOVEAL_SEED_STEP 1
#endif

namespace foveal::test {

constexpr Context kReference{.backend = Backend::kReference};

inline bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Inputs are of order 1, so a value may differ by the tolerance times one more than its size.
inline void expect_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  const std::vector<double> a = values_of(actual), e = values_of(expected);
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (same(a[i], e[i])) continue;
    ASSERT_TRUE(std::isfinite(e[i]) && std::abs(a[i] - e[i]) <= tolerance * (1 + std::abs(e[i])))
        << "element " << i << " is " << a[i] << ", not " << e[i];
  }
}

inline double tolerance(DType dtype) {
  return dtype == DType::kFloat32 ? 4e-6 : dtype == DType::kFloat16 ? 1e-3 : 8e-3;
}

template <class Check>
void in_every_instruction_set(Check check) {
  for (const cpu::InstructionSet* set : cpu::supported_instruction_sets()) {
    SCOPED_TRACE(set->name);
    const cpu::UseInstructionSet use(*set);
    check();
  }
}

inline void expect_matches_reference(RandomCall call) {
  const RandomCall::Result expected = call.run(kReference);
  const double limit = tolerance(expected.out.dtype);
  // A kernel may round the inputs that it has changed to 16 bits. The reference rounds only what a cache stores.
  const double roundings = call.changes_inputs() && expected.out.dtype != DType::kFloat32 ? 2 : 1;
  in_every_instruction_set([&] {
    const RandomCall::Result actual = call.run();
    expect_close(actual.out, expected.out, roundings * limit);
    expect_close(actual.lse, expected.lse, roundings * limit);
    for (std::size_t i = 0; i < expected.key_pools.size(); ++i) {
      expect_close(actual.key_pools[i], expected.key_pools[i], limit);
    }
    for (std::size_t i = 0; i < expected.value_pools.size(); ++i) {
      expect_close(actual.value_pools[i], expected.value_pools[i], call.changes_values() ? limit : 0);
    }
  });
}

inline void expect_same_bits_on_any_threads(RandomCall call) {
  const int threads = omp_get_max_threads();
  in_every_instruction_set([&] {
    omp_set_num_threads(1);
    const RandomCall::Result alone = call.run();
    omp_set_num_threads(5);
    const RandomCall::Result together = call.run();
    expect_close(together.out, alone.out, 0);
    expect_close(together.lse, alone.lse, 0);
  });
  omp_set_num_threads(threads);
}

}  // namespace foveal::test
