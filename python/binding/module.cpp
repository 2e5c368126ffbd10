// foveal._core: the C++ API on Python objects. python/foveal/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "arrays.h"
#include "call.h"
#include "core/backend.h"
#include "cuda/jit/nvrtc_search.h"
#include "cuda/runtime/gpu.h"
#include "foveal/foveal.h"
#include "module.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;

template <typename T>
T* pointer(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): Python holds pointers as integers
}

// Asks a Python function for an array, and keeps it until the call has been launched.
struct Workspace {
  nb::handle allocate;
  nb::object array{};

  static void* make(std::size_t bytes, void* user_data) {
    const nb::gil_scoped_acquire locked;
    Workspace& workspace = *static_cast<Workspace*>(user_data);
    workspace.array = workspace.allocate(bytes);
    return Arrays().output(workspace.array, "the workspace").data;
  }
};

// Python runs its signal handlers on the main thread alone.
void run_signal_handlers() {
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void attend(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, const nb::dict& options,
            int backend, std::uintptr_t stream, nb::handle allocate) {
  Arrays arrays;
  const Call call(q, k, v, out, lse, options, arrays);
  Workspace workspace{allocate};
  const Context context{.backend = Backend{backend},
                        .stream = pointer<void>(stream),
                        .status = call.status,
                        .allocate = Workspace::make,
                        .user_data = &workspace};

  const nb::gil_scoped_release unlocked;
  core::attend(call.call(), context, run_signal_handlers);
}

void write_slots(nb::handle k, nb::handle v, nb::handle slots, const nb::dict& options, int backend,
                 std::uintptr_t stream) {
  Arrays arrays;
  const Call call(nb::none(), k, v, nb::none(), nb::none(), options, arrays);
  const Tensor slot_view = arrays.input(slots, "slots");

  const nb::gil_scoped_release unlocked;
  write_cache(call.tensors.k, call.tensors.v, call.cache.value_or(KVCache{}), slot_view,
              {.backend = Backend{backend}, .stream = pointer<void>(stream), .status = call.status});
}

void search_prefixes(nb::handle table, nb::handle lengths, std::int64_t page_size, nb::handle prefixes, int backend,
                     std::uintptr_t stream) {
  Arrays arrays;
  const KVCache cache{.k = contiguous(nullptr, DType::kUInt8, {0, page_size, 1, 1}),
                      .lengths = arrays.input(lengths, "cache.lengths"),
                      .page_table = arrays.input(table, "cache.page_table")};
  const Tensor result = arrays.output(prefixes, "prefixes");

  const nb::gil_scoped_release unlocked;
  find_prefixes(cache, result, {.backend = Backend{backend}, .stream = pointer<void>(stream)});
}

std::string explain_call(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
                         const nb::dict& options, int backend) {
  Arrays arrays;
  return core::explain(Call(q, k, v, out, lse, options, arrays).call(), {.backend = Backend{backend}});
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

// Not allocated by torch, which could put it in a CUDA graph's pool. A negative index names the host.
nb::ndarray<nb::pytorch, std::int32_t> shared_status(int index) {
  static std::int32_t of_host = 0;
  if (index < 0) return {&of_host, {1}};
  return {
      cuda::shared_status(Device::cuda(index)), {1}, {}, {}, nb::dtype<std::int32_t>(), nb::device::cuda::value, index};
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
  module.attr("MAX_PARTIALS") = kMaxPartials;
  module.attr("PREFIX_LEVELS") = kPrefixLevels;

  module.def("attend", attend, "q"_a.none(), "k"_a.none(), "v"_a.none(), "out"_a.none(), "lse"_a.none(), "options"_a,
             "backend"_a, "stream"_a, "allocate"_a.none());
  module.def("write_cache", write_slots, "k"_a.none(), "v"_a.none(), "slots"_a.none(), "options"_a, "backend"_a,
             "stream"_a);
  module.def("find_prefixes", search_prefixes, "table"_a.none(), "lengths"_a.none(), "page_size"_a, "prefixes"_a,
             "backend"_a, "stream"_a);
  module.def("explain", explain_call, "q"_a.none(), "k"_a.none(), "v"_a.none(), "out"_a.none(), "lse"_a.none(),
             "options"_a, "backend"_a);
  module.def("merge", merge_parts, "outs"_a, "lses"_a, "out"_a, "lse"_a.none(), "backend"_a, "stream"_a);
  define_schema(module);
  define_shortcuts(module);
  define_tables(module);
  define_kernels(module);

  module.def("describe_machine", [] { return cpu::describe_machine() + "\n" + cuda::describe_machine(); });
  module.def("add_package_folder", [](const nb::bytes& folder) { cuda::add_package_folder(folder.c_str()); });
  module.def("shared_status", shared_status, nb::rv_policy::reference);
  module.def("attach_host_gpu", [](std::uintptr_t gpu) { cuda::attach_host_gpu(pointer<cuda::Gpu>(gpu)); });
  module.def("open_gpu",
             [](int index) { return reinterpret_cast<std::uintptr_t>(&cuda::open_gpu(Device::cuda(index), nullptr)); });
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_core, module) { foveal::python::define(module); }
