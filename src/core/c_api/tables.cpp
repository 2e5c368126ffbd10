// The C API's side of tables.h.
#include <limits>
#include <vector>

#include "core/c_api/handles.h"

using namespace foveal;
using namespace foveal::c_api;

namespace {

using Scaling = decltype(RopeFrequencies::scaling);
constexpr std::array kScalingNames{"linear", "dynamic_ntk", "llama3", "yarn", "long_rope"};
static_assert(kScalingNames.size() == std::variant_size_v<Scaling>);

void for_each_member(LinearScaling& s, auto visit) { visit("factor", s.factor); }

void for_each_member(DynamicNtkScaling& s, auto visit) {
  visit("factor", s.factor);
  visit("trained_length", s.trained_length);
}

void for_each_member(Llama3Scaling& s, auto visit) {
  visit("factor", s.factor);
  visit("trained_length", s.trained_length);
  visit("low_freq_factor", s.low_freq_factor);
  visit("high_freq_factor", s.high_freq_factor);
}

void for_each_member(YarnScaling& s, auto visit) {
  visit("factor", s.factor);
  visit("trained_length", s.trained_length);
  visit("beta_fast", s.beta_fast);
  visit("beta_slow", s.beta_slow);
  visit("truncate", s.truncate);
  visit("mscale", s.mscale);
  visit("mscale_all_dim", s.mscale_all_dim);
  visit("magnitude", s.magnitude);
}

void for_each_member(LongRopeScaling& s, auto visit) {
  visit("factor", s.factor);
  visit("trained_length", s.trained_length);
  visit("short_factors", s.short_factors);
  visit("long_factors", s.long_factors);
  visit("short_magnitude", s.short_magnitude);
  visit("long_magnitude", s.long_magnitude);
}

// Whether a member is a `Value`, or an optional one.
template <class Member, class Value>
constexpr bool kHolds = std::is_same_v<Member, Value> || std::is_same_v<Member, std::optional<Value>>;

template <class Member>
constexpr const char* kKindName = kHolds<Member, double>    ? "real"
                                  : kHolds<Member, int64_t> ? "integer"
                                  : kHolds<Member, bool>    ? "flag"
                                                            : "reals";

template <class Value>
void set_member(foveal_rope_frequencies* handle, const char* name, const Value& value) {
  Handles::of_process().with<RopeFrequencies>(handle, [&](RopeFrequencies& frequencies) {
    const std::string_view wanted = not_null("name", name);
    bool is_known = false;
    const auto set_if_named = [&]<class Member>(const char* member_name, Member& member) {
      if (wanted != member_name) return;
      is_known = true;
      if constexpr (kHolds<Member, Value>) {
        member = value;
      } else {
        refuse<TypeError>(name, " is of another kind; use foveal_rope_frequencies_set_", kKindName<Member>);
      }
    };
    set_if_named("theta", frequencies.theta);
    set_if_named("length", frequencies.length);
    std::visit([&](auto& scaling) { for_each_member(scaling, set_if_named); }, frequencies.scaling);
    if (!is_known) refuse('"', name, "\" is not a setting of ", kScalingNames[frequencies.scaling.index()], " scaling");
  });
}

}  // namespace

foveal_status_code foveal_rope_frequencies_create(const char* scaling, foveal_rope_frequencies** frequencies) {
  return guarded([&] {
    const std::array<Scaling, kScalingNames.size()> defaults{LinearScaling{}, DynamicNtkScaling{}, Llama3Scaling{},
                                                             YarnScaling{}, LongRopeScaling{}};
    Handles::of_process().create(RopeFrequencies{.scaling = defaults[index_of("scaling", scaling, kScalingNames)]},
                                 frequencies);
  });
}

foveal_status_code foveal_rope_frequencies_destroy(foveal_rope_frequencies* frequencies) {
  return guarded([&] { Handles::of_process().destroy<RopeFrequencies>(frequencies); });
}

foveal_status_code foveal_rope_frequencies_set_integer(foveal_rope_frequencies* frequencies, const char* name,
                                                       int64_t value) {
  return guarded([&] { set_member(frequencies, name, value); });
}

foveal_status_code foveal_rope_frequencies_set_real(foveal_rope_frequencies* frequencies, const char* name,
                                                    double value) {
  return guarded([&] { set_member(frequencies, name, value); });
}

foveal_status_code foveal_rope_frequencies_set_flag(foveal_rope_frequencies* frequencies, const char* name,
                                                    bool value) {
  return guarded([&] { set_member(frequencies, name, value); });
}

foveal_status_code foveal_rope_frequencies_set_reals(foveal_rope_frequencies* frequencies, const char* name,
                                                     const double* values, size_t count) {
  return guarded([&] {
    const std::span reals(not_null("values", values), count);
    set_member(frequencies, name, std::vector(reals.begin(), reals.end()));
  });
}

foveal_status_code foveal_max_rope_positions(const foveal_rope_frequencies* frequencies, int64_t* positions) {
  return guarded([&] {
    const std::optional<int64_t> most = max_rope_positions(Handles::of_process().copy<RopeFrequencies>(frequencies));
    *not_null("positions", positions) = most.value_or(std::numeric_limits<int64_t>::max());
  });
}

foveal_status_code foveal_fill_rope_table(const foveal_tensor* table, const foveal_rope_frequencies* frequencies) {
  return guarded([&] {
    fill_rope_table(to_tensor(*not_null("table", table)), Handles::of_process().copy<RopeFrequencies>(frequencies));
  });
}

foveal_status_code foveal_fill_alibi_slopes(const foveal_tensor* slopes, int64_t rank, int64_t ranks) {
  return guarded([&] { fill_alibi_slopes(to_tensor(*not_null("slopes", slopes)), {rank, ranks}); });
}

foveal_status_code foveal_fill_logn_table(const foveal_tensor* table, int64_t trained_length) {
  return guarded([&] { fill_logn_table(to_tensor(*not_null("table", table)), trained_length); });
}
