// foveal._core: the C++ API on Python objects. python/foveal/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "arrays.h"
#include "core/backend.h"
#include "cuda/compiler.h"
#include "cuda/gpu.h"
#include "foveal/foveal.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;

// Reads a tuple from first to last.
class Fields {
 public:
  Fields(nb::handle tuple, Arrays& arrays) : tuple_(nb::cast<nb::tuple>(tuple)), arrays_(arrays) {}

  Tensor input(const char* name) { return arrays_.input(next(), name); }
  Tensor output(const char* name) { return arrays_.output(next(), name); }

  template <typename T>
  T plain() {
    return nb::cast<T>(next());
  }

  template <typename T>
  std::optional<T> number(const char* name) {
    const nb::handle field = next();
    if (field.is_none()) return std::nullopt;
    if (T value{}; nb::try_cast(field, value)) return value;
    throw TypeError(std::string(name) + " is " + nb::repr(field).c_str() + "; pass " +
                    (std::is_integral_v<T> ? "a 64-bit integer" : "a number") + " or None");
  }

 private:
  nb::handle next() { return tuple_[index_++]; }

  nb::tuple tuple_;
  Arrays& arrays_;
  std::size_t index_ = 0;
};

// The arguments of attention or of cached_attention. The two tuples are those of python/foveal/_arguments.py.
struct Call {
  Arrays arrays;
  Tensors tensors;
  Options options;
  std::optional<KVCache> cache;

  Call(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, nb::handle option_fields,
       nb::handle cache_fields)
      : tensors{.q = arrays.input(q, "q"),
                .k = arrays.input(k, "k"),
                .v = arrays.input(v, "v"),
                .out = arrays.output(out, "out"),
                .lse = arrays.output(lse, "lse")} {
    read_options({option_fields, arrays});
    if (!cache_fields.is_none()) read_cache({cache_fields, arrays});
  }

  void read_options(Fields fields) {
    options.sequences = {.q_offsets = fields.input("q_offsets"),
                         .kv_offsets = fields.input("kv_offsets"),
                         .q_lengths = fields.input("q_lengths"),
                         .max_q_len = fields.number<std::int64_t>("max_q_len"),
                         .max_kv_len = fields.number<std::int64_t>("max_kv_len")};
    options.mask = {.causal = Causal{fields.plain<int>()},
                    .window = {fields.number<std::int64_t>("the left side of window"),
                               fields.number<std::int64_t>("the right side of window")},
                    .dense = fields.input("mask")};
    options.score = {.scale = fields.number<double>("scale"),
                     .softcap = fields.number<double>("softcap").value_or(0),
                     .sinks = fields.input("sinks")};
  }

  void read_cache(Fields fields) {
    const bool appends = static_cast<bool>(tensors.k);
    cache = {.k = appends ? fields.output("cache.k") : fields.input("cache.k"),
             .v = appends ? fields.output("cache.v") : fields.input("cache.v"),
             .lengths = fields.input("cache.lengths"),
             .page_table = fields.input("cache.page_table"),
             .left_padding = fields.input("cache.left_padding"),
             .lengths_include_new = fields.plain<bool>()};
    options.rope = {.table = fields.input("rope.table"), .style = Rope::Style{fields.plain<int>()}};
  }
};

template <typename T>
T* pointer(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): Python holds pointers as integers
}

void attend(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, nb::handle options,
            nb::handle cache, int backend, std::uintptr_t stream, nb::handle state, nb::handle allocate) {
  Call call(q, k, v, out, lse, options, cache);
  Context context{.backend = Backend{backend}, .stream = pointer<void>(stream)};

  nb::object workspace;
  if (!allocate.is_none()) {
    context.state = call.arrays.output(state, "the state").data;
    context.workspace_size = call.cache ? workspace_bytes(call.tensors, *call.cache, call.options, context)
                                        : workspace_bytes(call.tensors, call.options, context);
    if (context.workspace_size > 0) {
      workspace = allocate(context.workspace_size);
      context.workspace = call.arrays.output(workspace, "the workspace").data;
    }
  }

  const nb::gil_scoped_release unlocked;
  if (call.cache) {
    cached_attention(call.tensors, *call.cache, call.options, context);
  } else {
    attention(call.tensors, call.options, context);
  }
}

std::string explain_call(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, nb::handle options,
                         nb::handle cache, int backend) {
  const Call call(q, k, v, out, lse, options, cache);
  const Context context{.backend = Backend{backend}};
  return call.cache ? explain(call.tensors, *call.cache, call.options, context)
                    : explain(call.tensors, call.options, context);
}

void merge_parts(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse, int backend,
                 std::uintptr_t stream) {
  Arrays arrays;
  std::vector<Partial> parts(outs.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i] = {arrays.input(outs[i], "one of outs"), arrays.input(lses[i], "one of lses")};
  }
  const Partial result{arrays.output(out, "out"), arrays.output(lse, "lse")};

  const nb::gil_scoped_release unlocked;
  merge(parts, result, {.backend = Backend{backend}, .stream = pointer<void>(stream)});
}

// nanobind itself makes a ValueError of any other std::invalid_argument.
void translate_type_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void define(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::register_exception_translator(translate_type_error);

  module.attr("VERSION") = FOVEAL_VERSION;
  module.attr("STATE_BYTES") = kStateBytes;
  module.attr("MAX_PARTIALS") = kMaxPartials;

  module.def("attend", attend, "q"_a.none(), "k"_a.none(), "v"_a.none(), "out"_a.none(), "lse"_a.none(), "options"_a,
             "cache"_a.none(), "backend"_a, "stream"_a, "state"_a.none(), "allocate"_a.none());
  module.def("explain", explain_call, "q"_a.none(), "k"_a.none(), "v"_a.none(), "out"_a.none(), "lse"_a.none(),
             "options"_a, "cache"_a.none(), "backend"_a);
  module.def("merge", merge_parts, "outs"_a, "lses"_a, "out"_a, "lse"_a.none(), "backend"_a, "stream"_a);

  module.def("describe_machine", [] { return cpu::describe_machine() + "\n" + cuda::describe_machine(); });
  module.def("add_nvrtc_directory", cuda::add_nvrtc_directory);
  module.def("attach_host_gpu", [](std::uintptr_t gpu) { cuda::attach_host_gpu(pointer<cuda::Gpu>(gpu)); });
  module.def("open_gpu",
             [](int index) { return reinterpret_cast<std::uintptr_t>(&cuda::open_gpu(Device::cuda(index), nullptr)); });
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_core, module) { foveal::python::define(module); }
