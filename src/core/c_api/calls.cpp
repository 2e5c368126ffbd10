// The C API's calls and contexts. The options come from the schema, so a new one needs no code here.
#include <string>
#include <vector>

#include "core/c_api/handles.h"
#include "core/validate/tensor_checks.h"

using namespace foveal;
using namespace foveal::c_api;
using core::Kind;

namespace {

const core::Option& option_named(const char* name) {
  const std::span schema = core::schema();
  const auto found = std::ranges::find(schema, std::string_view(not_null("name", name)), &core::Option::name);
  if (found == schema.end()) refuse('"', name, "\" is not an option; docs/c.md lists their names");
  return *found;
}

// `make_value` takes the option.
template <class MakeValue>
foveal_status_code set_option(foveal_call* call, const char* name, Kind kind, MakeValue make_value) {
  return guarded([&] {
    Handles::of_process().with<GivenOptions>(call, [&](GivenOptions& given) {
      const core::Option& option = option_named(name);
      if (option.member.kind != kind) {
        refuse<TypeError>(name, " is no ", core::kKindNames.at(int(kind)), "; use foveal_call_set_",
                          core::kKindNames.at(int(option.member.kind)));
      }
      given.insert_or_assign(&option, make_value(option));
    });
  });
}

template <class Change>
foveal_status_code change_context(foveal_context* context, Change change) {
  return guarded([&] { Handles::of_process().with<Context>(context, change); });
}

// `use` takes copies, so it runs without the lock, and a callback may call the API.
template <class Use>
foveal_status_code with_call(const foveal_call* call, const foveal_context* context, Use use) {
  return guarded([&] {
    core::Arguments arguments;
    Handles::of_process().with<GivenOptions>(call, [&](const GivenOptions& given) {
      for (const auto& [option, value] : given) option->member.set(arguments, value);
    });
    use(arguments.call(), Handles::of_process().copy<Context>(context));
  });
}

Partial to_partial(const foveal_partial& part) { return {to_tensor(part.out), to_tensor(part.lse)}; }

}  // namespace

foveal_status_code foveal_call_create(foveal_call** call) {
  return guarded([&] { Handles::of_process().create(GivenOptions{}, call); });
}

foveal_status_code foveal_call_destroy(foveal_call* call) {
  return guarded([&] { Handles::of_process().destroy<GivenOptions>(call); });
}

foveal_status_code foveal_call_set_tensor(foveal_call* call, const char* name, const foveal_tensor* value) {
  return set_option(call, name, Kind::kTensor, [&](auto&) { return to_tensor(*not_null(name, value)); });
}

foveal_status_code foveal_call_set_integer(foveal_call* call, const char* name, int64_t value) {
  return set_option(call, name, Kind::kInteger, [&](auto&) { return value; });
}

foveal_status_code foveal_call_set_real(foveal_call* call, const char* name, double value) {
  return set_option(call, name, Kind::kReal, [&](auto&) { return value; });
}

foveal_status_code foveal_call_set_flag(foveal_call* call, const char* name, bool value) {
  return set_option(call, name, Kind::kFlag, [&](auto&) { return int64_t{value}; });
}

foveal_status_code foveal_call_set_choice(foveal_call* call, const char* name, const char* value) {
  return set_option(call, name, Kind::kChoice,
                    [&](auto& option) { return int64_t(index_of(name, value, option.choices)); });
}

foveal_status_code foveal_call_unset(foveal_call* call, const char* name) {
  return guarded([&] {
    Handles::of_process().with<GivenOptions>(call, [&](GivenOptions& given) { given.erase(&option_named(name)); });
  });
}

foveal_status_code foveal_context_create(foveal_context** context) {
  return guarded([&] { Handles::of_process().create(Context{}, context); });
}

foveal_status_code foveal_context_destroy(foveal_context* context) {
  return guarded([&] { Handles::of_process().destroy<Context>(context); });
}

foveal_status_code foveal_context_set_backend(foveal_context* context, const char* backend) {
  return change_context(context,
                        [&](Context& c) { c.backend = Backend(index_of("backend", backend, core::kBackendNames)); });
}

foveal_status_code foveal_context_set_stream(foveal_context* context, void* stream) {
  return change_context(context, [&](Context& c) { c.stream = stream; });
}

foveal_status_code foveal_context_set_workspace(foveal_context* context, void* workspace, size_t size) {
  return change_context(context, [&](Context& c) {
    c.workspace = workspace;
    c.workspace_size = size;
  });
}

foveal_status_code foveal_context_set_state(foveal_context* context, void* state) {
  return change_context(context, [&](Context& c) { c.state = state; });
}

foveal_status_code foveal_context_set_status(foveal_context* context, void* status) {
  return change_context(context, [&](Context& c) { c.status = status; });
}

foveal_status_code foveal_context_set_allocate(foveal_context* context, foveal_allocate allocate, void* user_data) {
  return change_context(context, [&](Context& c) {
    c.allocate = allocate;
    c.user_data = user_data;
  });
}

foveal_status_code foveal_context_set_gpu(foveal_context* context, const foveal_gpu_spec* gpu) {
  return change_context(context, [&](Context& c) {
    c.gpu = gpu ? std::optional(GpuSpec{gpu->arch, gpu->sms, gpu->shared_bytes}) : std::nullopt;
  });
}

foveal_status_code foveal_attention(const foveal_call* call, const foveal_context* context) {
  return with_call(call, context, [](const core::Call& given, const Context& where) {
    if (given.cache) refuse("an option of the cache is set; unset it, or call foveal_cached_attention");
    core::attend(given, where);
  });
}

foveal_status_code foveal_cached_attention(const foveal_call* call, const foveal_context* context) {
  return with_call(call, context, [](const core::Call& given, const Context& where) {
    if (!given.cache) refuse("cache.k is missing; set it, or call foveal_attention");
    core::attend(given, where);
  });
}

foveal_status_code foveal_write_cache(const foveal_call* call, const foveal_tensor* slots,
                                      const foveal_context* context) {
  return with_call(call, context, [&](const core::Call& given, const Context& where) {
    if (!given.cache) refuse("cache.k is missing; set it");
    for (const auto [option, tensor] : core::GivenTensors(given)) {
      if (option->name == "k" || option->name == "v" || option->name.starts_with("cache.")) continue;
      refuse(option->name, " is set, but foveal_write_cache only stores k and v; unset it");
    }
    write_cache(given.tensors.k, given.tensors.v, *given.cache, to_tensor(*not_null("slots", slots)), where);
  });
}

foveal_status_code foveal_find_prefixes(const foveal_call* call, const foveal_tensor* prefixes,
                                        const foveal_context* context) {
  static_assert(FOVEAL_PREFIX_LEVELS == kPrefixLevels);
  return with_call(call, context, [&](const core::Call& given, const Context& where) {
    if (!given.cache) refuse("cache.k is missing; set it");
    find_prefixes(*given.cache, to_tensor(*not_null("prefixes", prefixes)), where);
  });
}

foveal_status_code foveal_merge(const foveal_partial* parts, size_t count, const foveal_partial* result,
                                const foveal_context* context) {
  return guarded([&] {
    const auto where = Handles::of_process().copy<Context>(context);
    core::check_count("parts", int64_t(count), "entries", 1, kMaxPartials);
    std::vector<Partial> converted(count);
    std::ranges::transform(std::span(not_null("parts", parts), count), converted.begin(), to_partial);
    merge(converted, to_partial(*not_null("result", result)), where);
  });
}

foveal_status_code foveal_workspace_bytes(const foveal_call* call, const foveal_context* context, size_t* bytes) {
  return with_call(call, context, [&](const core::Call& given, const Context& where) {
    *not_null("bytes", bytes) = core::workspace_bytes(given, where);
  });
}

foveal_status_code foveal_workspace_bound(const foveal_call* largest, const foveal_context* context, size_t* bytes) {
  return with_call(largest, context, [&](const core::Call& given, const Context& where) {
    *not_null("bytes", bytes) = core::workspace_bound(given, where);
  });
}

foveal_status_code foveal_explain(const foveal_call* call, const foveal_context* context, const char** text) {
  return with_call(call, context, [&](const core::Call& given, const Context& where) {
    thread_local std::string last;
    not_null("text", text);
    last = core::explain(given, where);
    *text = last.c_str();
  });
}

foveal_status_code foveal_precompile(const foveal_call* largest, const foveal_context* context,
                                     foveal_progress progress, void* user_data, size_t* compiled) {
  return with_call(largest, context, [&](const core::Call& given, const Context& where) {
    const size_t count = core::precompile(given, where, [&](size_t done, size_t total) {
      if (progress && !progress(done, total, user_data))
        refuse<Cancelled>("cancelled after ", done, " of ", total, " kernels");
    });
    if (compiled) *compiled = count;
  });
}
