#include "through_c.h"

#include <memory>

#include "core/errors.h"
#include "fields.h"
#include "foveal/c_api.h"

namespace foveal::test::through_c {
namespace {

void check(foveal_status_code code) {
  if (code == FOVEAL_INVALID_ARGUMENT || code == FOVEAL_TYPE_ERROR) throw std::invalid_argument(foveal_last_error());
  if (code != FOVEAL_OK) throw std::runtime_error(foveal_last_error());
}

template <class Handle>
using Owned = std::unique_ptr<Handle, foveal_status_code (*)(Handle*)>;

foveal_tensor to_c(const Tensor& tensor) {
  foveal_tensor result{tensor.data, int(tensor.dtype), {int(tensor.device.kind), tensor.device.index}, tensor.rank, {},
                       {}};
  std::ranges::copy(tensor.shape, result.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

foveal_partial to_c(const Partial& part) { return {to_c(part.out), to_c(part.lse)}; }

void set(foveal_call* call, const char* name, const Tensor& value) {
  const foveal_tensor tensor = to_c(value);
  check(foveal_call_set_tensor(call, name, &tensor));
}
void set(foveal_call* call, const char* name, std::int64_t value) { check(foveal_call_set_integer(call, name, value)); }
void set(foveal_call* call, const char* name, double value) { check(foveal_call_set_real(call, name, value)); }
void set(foveal_call* call, const char* name, bool value) { check(foveal_call_set_flag(call, name, value)); }

template <class Enum>
requires std::is_enum_v<Enum>
void set(foveal_call* call, const char* name, Enum value) {
  const std::span choices = option_named(name).choices;
  check(foveal_call_set_choice(call, name, std::size_t(value) < choices.size() ? choices[int(value)] : "unknown"));
}

void set(foveal_rope_frequencies* frequencies, const char* name, std::int64_t value) {
  check(foveal_rope_frequencies_set_integer(frequencies, name, value));
}
void set(foveal_rope_frequencies* frequencies, const char* name, double value) {
  check(foveal_rope_frequencies_set_real(frequencies, name, value));
}
void set(foveal_rope_frequencies* frequencies, const char* name, bool value) {
  check(foveal_rope_frequencies_set_flag(frequencies, name, value));
}
void set(foveal_rope_frequencies* frequencies, const char* name, const std::vector<double>& values) {
  check(foveal_rope_frequencies_set_reals(frequencies, name, values.data(), values.size()));
}

template <class T>
void set(auto* handle, const char* name, const std::optional<T>& value) {
  if (value) set(handle, name, *value);
}

Owned<foveal_call> to_c(core::Arguments arguments) {
  foveal_call* call = nullptr;
  check(foveal_call_create(&call));
  Owned<foveal_call> owned(call, foveal_call_destroy);
  for_each_field(arguments, [call](const char* name, const auto& value) { set(call, name, value); });
  if (arguments.cache) set(call, "cache.ring", arguments.cache->ring.has_value());
  return owned;
}

Owned<foveal_context> to_c(const Context& given) {
  foveal_context* context = nullptr;
  check(foveal_context_create(&context));
  Owned<foveal_context> owned(context, foveal_context_destroy);
  const auto& [backend, stream, workspace, workspace_size, state, status, allocate, user_data, gpu] = given;
  check(foveal_context_set_backend(context, core::kBackendNames.at(int(backend))));
  check(foveal_context_set_stream(context, stream));
  check(foveal_context_set_workspace(context, workspace, workspace_size));
  check(foveal_context_set_state(context, state));
  check(foveal_context_set_status(context, status));
  check(foveal_context_set_allocate(context, allocate, user_data));
  const foveal_gpu_spec spec = gpu ? foveal_gpu_spec{gpu->arch, gpu->sms, gpu->shared_bytes} : foveal_gpu_spec{};
  check(foveal_context_set_gpu(context, gpu ? &spec : nullptr));
  return owned;
}

template <class Result>
Result planned(foveal_status_code (*plan)(const foveal_call*, const foveal_context*, Result*),
               const core::Arguments& call, const Context& context) {
  Result result{};
  check(plan(to_c(call).get(), to_c(context).get(), &result));
  return result;
}

}  // namespace

void attend(const core::Arguments& call, const Context& context) {
  check((call.cache ? foveal_cached_attention : foveal_attention)(to_c(call).get(), to_c(context).get()));
}

void write_cache(const core::Arguments& call, const Tensor& slots, const Context& context) {
  const foveal_tensor tensor = to_c(slots);
  check(foveal_write_cache(to_c(call).get(), &tensor, to_c(context).get()));
}

void merge(std::span<const Partial> parts, const Partial& result, const Context& context) {
  std::vector<foveal_partial> converted;
  for (const Partial& part : parts) converted.push_back(to_c(part));
  const foveal_partial merged = to_c(result);
  check(foveal_merge(converted.data(), converted.size(), &merged, to_c(context).get()));
}

std::size_t workspace_bytes(const core::Arguments& call, const Context& context) {
  return planned(foveal_workspace_bytes, call, context);
}

std::size_t workspace_bound(const core::Arguments& call, const Context& context) {
  return planned(foveal_workspace_bound, call, context);
}

std::string explain(const core::Arguments& call, const Context& context) {
  return planned(foveal_explain, call, context);
}

void fill_rope_table(const Tensor& table, RopeFrequencies frequencies) {
  constexpr std::array kScalings{"linear", "dynamic_ntk", "llama3", "yarn", "long_rope"};
  foveal_rope_frequencies* handle = nullptr;
  check(foveal_rope_frequencies_create(kScalings.at(frequencies.scaling.index()), &handle));
  const Owned<foveal_rope_frequencies> owned(handle, foveal_rope_frequencies_destroy);
  for_each_field(frequencies, [handle](const char* name, const auto& value) { set(handle, name, value); });
  const foveal_tensor tensor = to_c(table);
  check(foveal_fill_rope_table(&tensor, handle));
}

void fill_alibi_slopes(const Tensor& slopes, const HeadShard& shard) {
  const foveal_tensor tensor = to_c(slopes);
  check(foveal_fill_alibi_slopes(&tensor, shard.rank, shard.ranks));
}

void fill_logn_table(const Tensor& table, std::int64_t trained_length) {
  const foveal_tensor tensor = to_c(table);
  check(foveal_fill_logn_table(&tensor, trained_length));
}

}  // namespace foveal::test::through_c
