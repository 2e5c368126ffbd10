#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "arrays.h"
#include "foveal/tables.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using std::int64_t;

void define_scalings(nb::module_& module) {
  using Magnitude = std::optional<double>;
  using Factors = std::vector<double>;
  nb::class_<LinearScaling>(module, "LinearScaling").def(nb::init<double>(), "factor"_a);
  nb::class_<DynamicNtkScaling>(module, "DynamicNtkScaling")
      .def(nb::init<double, int64_t>(), "factor"_a, "trained_length"_a);
  nb::class_<Llama3Scaling>(module, "Llama3Scaling")
      .def(nb::init<double, int64_t, double, double>(), "factor"_a, "trained_length"_a, "low_freq_factor"_a,
           "high_freq_factor"_a);
  nb::class_<YarnScaling>(module, "YarnScaling")
      .def(nb::init<double, int64_t, double, double, bool, double, double, Magnitude>(), "factor"_a, "trained_length"_a,
           "beta_fast"_a, "beta_slow"_a, "truncate"_a, "mscale"_a, "mscale_all_dim"_a, "magnitude"_a.none());
  nb::class_<LongRopeScaling>(module, "LongRopeScaling")
      .def(nb::init<double, int64_t, Factors, Factors, Magnitude, Magnitude>(), "factor"_a, "trained_length"_a,
           "short_factors"_a, "long_factors"_a, "short_magnitude"_a.none(), "long_magnitude"_a.none());
}

}  // namespace

void define_tables(nb::module_& module) {
  using Scaling = decltype(RopeFrequencies::scaling);
  define_scalings(module);
  module.def(
      "max_rope_positions",
      [](const Scaling& scaling, std::optional<int64_t> length) {
        return max_rope_positions({.scaling = scaling, .length = length});
      },
      "scaling"_a, "length"_a.none());
  module.def(
      "fill_rope_table",
      [](nb::handle table, double theta, const Scaling& scaling, std::optional<int64_t> length) {
        fill_rope_table(Arrays().output(table, "table"), {.theta = theta, .scaling = scaling, .length = length});
      },
      "table"_a, "theta"_a, "scaling"_a, "length"_a.none());
  module.def(
      "fill_alibi_slopes",
      [](nb::handle slopes, int64_t rank, int64_t ranks) {
        fill_alibi_slopes(Arrays().output(slopes, "slopes"), {.rank = rank, .ranks = ranks});
      },
      "slopes"_a, "rank"_a, "ranks"_a);
  module.def(
      "fill_logn_table",
      [](nb::handle table, int64_t trained_length) {
        fill_logn_table(Arrays().output(table, "table"), trained_length);
      },
      "table"_a, "trained_length"_a);
}

}  // namespace foveal::python
