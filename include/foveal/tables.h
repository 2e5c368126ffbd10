// The usual tables of RoPE, ALiBi and logn. docs/contract.md has their formulas.
//
// Each function fills a float32 tensor in host memory, whose shape says how much is wanted. It computes in float64 and
// rounds once. Bad arguments throw std::invalid_argument before anything is written.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "foveal/tensor.h"

namespace foveal {

// In every scaling, `trained_length` is the context before it was extended, and `factor` is by how much.
struct LinearScaling {
  double factor = 1;
};

struct DynamicNtkScaling {
  double factor = 1;
  std::int64_t trained_length = 0;
};

struct Llama3Scaling {
  double factor = 8;
  std::int64_t trained_length = 8192;
  double low_freq_factor = 1, high_freq_factor = 4;
};

struct YarnScaling {
  double factor = 1;
  std::int64_t trained_length = 0;
  double beta_fast = 32, beta_slow = 1;
  bool truncate = true;  // the ramp between the two starts and ends on whole pairs
  double mscale = 1, mscale_all_dim = 0;
  std::optional<double> magnitude{};  // of the cosines and sines, in place of what the two mscales give
};

struct LongRopeScaling {
  double factor = 1;  // sets only the default magnitude
  std::int64_t trained_length = 0;
  std::vector<double> short_factors{}, long_factors{};  // [R / 2]; the long ones serve a length beyond trained_length
  std::optional<double> short_magnitude{}, long_magnitude{};
};

struct RopeFrequencies {
  double theta = 10000;
  std::variant<LinearScaling, DynamicNtkScaling, Llama3Scaling, YarnScaling, LongRopeScaling> scaling{};
  // Of the sequence that the table serves, on which dynamic NTK and LongRoPE depend. By default, any length up to their
  // trained_length.
  std::optional<std::int64_t> length{};
};

// The most positions that a table may have, since a longer sequence takes other frequencies. Empty if none does.
std::optional<std::int64_t> max_rope_positions(const RopeFrequencies& frequencies);

// `table` is [positions, R / 2, 2], as Rope::table.
void fill_rope_table(const Tensor& table, const RopeFrequencies& frequencies = {});

// The model's heads are split evenly and in order among `ranks`.
struct HeadShard {
  std::int64_t rank = 0, ranks = 1;
};

// `slopes` is [H], for the heads of one rank.
void fill_alibi_slopes(const Tensor& slopes, const HeadShard& shard = {});

// `table` is [positions], as Inputs::logn.
void fill_logn_table(const Tensor& table, std::int64_t trained_length);

}  // namespace foveal
