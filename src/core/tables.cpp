#include "foveal/tables.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/errors.h"
#include "core/validate/tensor_checks.h"

namespace foveal {
namespace core {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

void check_table(const char* name, const Tensor& table, std::initializer_list<Axis> shape) {
  TensorChecks("every table that is filled", Device{}, Backend::kCpu, Purpose::kRun)
      .check(name, table, {DType::kFloat32}, shape);
  check_count(name, table.shape[0], shape.begin()->name, 0, kMaxCount);
  check_writable(name, table);
}

void check_above(const char* name, double value, double bound = 0) {
  if (!(value > bound && std::isfinite(value))) refuse(name, " is ", value, "; it must be finite and above ", bound);
}

template <class Scaling>
void check_extension(const Scaling& scaling) {
  check_above("factor", scaling.factor);
  check_above("trained_length", double(scaling.trained_length));
}

// The angle by which each pair turns from one position to the next, and the magnitude of its cosine and sine.
struct Spectrum {
  std::vector<double> frequencies;
  double magnitude = 1;
};

// Settings that are each in range may still combine to numbers that are not.
void check_spectrum(const Spectrum& spectrum, std::int64_t positions) {
  if (!(spectrum.magnitude > 0 && spectrum.magnitude <= std::numeric_limits<float>::max())) {
    refuse("magnitude is ", spectrum.magnitude, "; it must be above 0, and finite in float32");
  }
  for (const double frequency : spectrum.frequencies) {
    if (std::isfinite(frequency * double(positions))) continue;
    refuse("theta and the scaling give a frequency of ", frequency, "; they must give finite angles");
  }
}

// Computes the spectrum of each kind of scaling.
struct SpectrumOf {
  double theta;
  std::int64_t pairs, length;

  Spectrum operator()(const LinearScaling& scaling) const {
    check_above("factor", scaling.factor);
    return interpolated(scaling.factor, [](double /*pair*/, double /*frequency*/) { return 1.0; });
  }

  Spectrum operator()(const DynamicNtkScaling& scaling) const {
    check_extension(scaling);
    if (length <= scaling.trained_length || pairs == 1) return powers_of(theta);
    const double stretch = scaling.factor * double(length) / double(scaling.trained_length) - scaling.factor + 1;
    return powers_of(theta * std::pow(stretch, double(pairs) / double(pairs - 1)));
  }

  Spectrum operator()(const Llama3Scaling& scaling) const {
    check_extension(scaling);
    const double low = scaling.low_freq_factor, high = scaling.high_freq_factor;
    check_above("low_freq_factor", low);
    if (high != low) check_above("high_freq_factor", high, low);  // Llama 4 Scout's are equal: its ramp is a step
    return interpolated(scaling.factor, [&](double /*pair*/, double frequency) {
      return (high - double(scaling.trained_length) * frequency / kTwoPi) / (high - low);
    });
  }

  Spectrum operator()(const YarnScaling& scaling) const {
    check_extension(scaling);
    check_above("theta", theta, 1);
    check_above("beta_fast", scaling.beta_fast);
    check_above("beta_slow", scaling.beta_slow);
    const auto pair_with_rotations = [&](double rotations) {
      return double(pairs) * std::log(double(scaling.trained_length) / (kTwoPi * rotations)) / std::log(theta);
    };
    const double fast = pair_with_rotations(scaling.beta_fast), slow = pair_with_rotations(scaling.beta_slow);
    const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
    const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, double(2 * pairs - 1));
    Spectrum spectrum = interpolated(scaling.factor, [&](double pair, double /*frequency*/) {
      return (pair - first) / (last == first ? 0.001 : last - first);
    });
    const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(scaling.factor, 1.0)); };
    spectrum.magnitude = scaling.magnitude.value_or(gain(scaling.mscale) / gain(scaling.mscale_all_dim));
    return spectrum;
  }

  Spectrum operator()(const LongRopeScaling& scaling) const {
    check_extension(scaling);
    check_factors("short_factors", scaling.short_factors);
    check_factors("long_factors", scaling.long_factors);
    const bool is_long = length > scaling.trained_length;
    Spectrum spectrum = powers_of(theta);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      spectrum.frequencies[pair] /= (is_long ? scaling.long_factors : scaling.short_factors)[pair];
    }
    const double usual =
        scaling.factor > 1 ? std::sqrt(1 + std::log(scaling.factor) / std::log(scaling.trained_length)) : 1;
    spectrum.magnitude = (is_long ? scaling.long_magnitude : scaling.short_magnitude).value_or(usual);
    return spectrum;
  }

 private:
  Spectrum powers_of(double base) const {
    Spectrum spectrum{std::vector<double>(pairs)};
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      spectrum.frequencies[pair] = std::pow(base, -double(pair) / double(pairs));
    }
    return spectrum;
  }

  // Blends each frequency, by its share from 0 to 1, with the same divided by `factor`.
  template <class Share>
  Spectrum interpolated(double factor, Share share_of) const {
    Spectrum spectrum = powers_of(theta);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      double& frequency = spectrum.frequencies[pair];
      frequency = std::lerp(frequency, frequency / factor, std::clamp(share_of(double(pair), frequency), 0.0, 1.0));
    }
    return spectrum;
  }

  void check_factors(const char* name, const std::vector<double>& factors) const {
    if (std::ssize(factors) != pairs) {
      refuse(name, " has ", factors.size(), " entries; it must have ", pairs, ", one for each pair of the table");
    }
    for (std::int64_t pair = 0; pair < pairs; ++pair) check_above(join(name, "[", pair, "]").c_str(), factors[pair]);
  }
};

}  // namespace
}  // namespace core

std::optional<std::int64_t> max_rope_positions(const RopeFrequencies& frequencies) {
  const std::int64_t length = frequencies.length.value_or(0);
  if (const auto* ntk = std::get_if<DynamicNtkScaling>(&frequencies.scaling)) {
    core::check_extension(*ntk);
    return std::max(length, ntk->trained_length);
  }
  if (const auto* longrope = std::get_if<LongRopeScaling>(&frequencies.scaling)) {
    core::check_extension(*longrope);
    if (length <= longrope->trained_length) return longrope->trained_length;
  }
  return std::nullopt;
}

void fill_rope_table(const Tensor& table, const RopeFrequencies& frequencies) {
  core::check_table("table", table, {{"positions"}, {"R / 2"}, {"(cos, sin)", 2}});
  core::check_count("table", table.shape[1], "pairs", 0, kMaxHeadSize / 2);
  core::check_above("theta", frequencies.theta);
  if (frequencies.length) core::check_above("length", double(*frequencies.length));
  const std::int64_t positions = table.shape[0], pairs = table.shape[1];
  const core::Spectrum spectrum =
      std::visit(core::SpectrumOf{frequencies.theta, pairs, frequencies.length.value_or(0)}, frequencies.scaling);
  core::check_spectrum(spectrum, positions);
  if (const auto most = max_rope_positions(frequencies); most && positions > *most) {
    core::refuse("table has ", positions, " positions, but this scaling changes its frequencies beyond ", *most,
                 " tokens; ask for at most ", *most, " positions, or pass the longer sequence's length");
  }

  for (std::int64_t position = 0; position < positions; ++position) {
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = double(position) * spectrum.frequencies[pair];  // float32 is off by 0.03 at 1,000,000
      float* cos_sin = static_cast<float*>(table.data) + position * table.strides[0] + pair * table.strides[1];
      cos_sin[0] = float(spectrum.magnitude * std::cos(angle));
      cos_sin[table.strides[2]] = float(spectrum.magnitude * std::sin(angle));
    }
  }
}

void fill_alibi_slopes(const Tensor& slopes, const HeadShard& shard) {
  core::check_table("slopes", slopes, {{"heads"}});
  const std::int64_t heads = slopes.shape[0];
  core::check_range("ranks", shard.ranks, 1, core::kMaxCount / std::max<std::int64_t>(heads, 1));
  core::check_range("rank", shard.rank, 0, shard.ranks - 1);
  // The first 2^n heads form a geometric series. The slopes of the other heads lie between its first terms.
  const auto series = double(std::bit_floor(std::uint64_t(heads * shard.ranks)));
  for (std::int64_t head = 0; head < heads; ++head) {
    const auto global = double(shard.rank * heads + head);
    const double term = global < series ? global + 1 : global - series + 0.5;
    static_cast<float*>(slopes.data)[head * slopes.strides[0]] = float(std::exp2(-8 * term / series));
  }
}

void fill_logn_table(const Tensor& table, std::int64_t trained_length) {
  core::check_table("table", table, {{"positions"}});
  core::check_above("trained_length", double(trained_length), 1);
  for (std::int64_t position = 0; position < table.shape[0]; ++position) {
    const double factor = std::max(1.0, std::log(position + 1) / std::log(trained_length));
    static_cast<float*>(table.data)[position * table.strides[0]] = float(factor);
  }
}

}  // namespace foveal
