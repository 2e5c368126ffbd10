#include "call.h"

#include <nanobind/stl/string_view.h>

#include <array>
#include <utility>

#include "core/errors.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;
using core::Kind;
using core::Written;

nb::handle rows_by_name;  // a dict of indices into the schema. Python's strings know their hashes.

const core::Option* find_option(nb::handle name) {
  PyObject* row = PyDict_GetItemWithError(rows_by_name.ptr(), name.ptr());
  return row ? &core::schema()[PyLong_AsSize_t(row)] : nullptr;
}

template <typename T>
T read_number(nb::handle value, std::string_view name, const char* expected) {
  if (T result{}; nb::try_cast(value, result)) return result;
  core::refuse<TypeError>(name, " is ", nb::repr(value).c_str(), "; pass ", expected);
}

core::Value read(const core::Option& option, nb::handle value, bool appends, Arrays& arrays) {
  switch (option.member.kind) {
    case Kind::kTensor:
      return arrays.view(value, option.name,
                         option.written == Written::kAlways || (appends && option.written == Written::kByAppend));
    case Kind::kReal:
      return read_number<double>(value, option.name, "a number");
    case Kind::kFlag:
      return std::int64_t{bool(nb::bool_(value))};
    default:
      return read_number<std::int64_t>(value, option.name, "a 64-bit integer");
  }
}

// From [B, H, S, D]. It takes torch microseconds to make each such view.
void put_tokens_first(Tensors& tensors) {
  for (Tensor* tensor : {&tensors.q, &tensors.k, &tensors.v, &tensors.out}) {
    std::swap(tensor->shape[1], tensor->shape[2]);
    std::swap(tensor->strides[1], tensor->strides[2]);
  }
}

nb::tuple tuple_of(std::span<const char* const> names) {
  nb::list list;
  for (const char* name : names) list.append(name);
  return nb::tuple(list);
}

}  // namespace

Call::Call(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, const nb::dict& given,
           Arrays& arrays)
    : Arguments{.tensors = {arrays.input(q, "q"), arrays.input(k, "k"), arrays.input(v, "v"), arrays.output(out, "out"),
                            arrays.output(lse, "lse")}} {
  for (const auto [key, value] : given) {
    if (const core::Option* option = find_option(key)) {
      option->member.set(*this, read(*option, value, !k.is_none(), arrays));
    } else if (const auto name = nb::cast<std::string_view>(key); name == "status") {
      status = arrays.output(value, name).data;
    } else if (name == "heads_first") {
      put_tokens_first(tensors);
    } else {
      core::refuse<TypeError>(name, " is not an option of this call");
    }
  }
}

bool holds_indices(nb::handle flat_name) {
  static const nb::handle status = PyUnicode_InternFromString("status");
  const core::Option* option = find_option(flat_name);
  return option ? option->contents == core::Contents::kIndices : flat_name.is(status);
}

void define_schema(nb::module_& module) {
  constexpr std::array kContents{"other", "like_q", "indices", "weights", "scale"};
  constexpr std::array kWritten{"never", "always", "by_append"};
  const nb::object row =
      nb::module_::import_("collections").attr("namedtuple")("Option", "kind contents written choices");
  const nb::dict schema;
  rows_by_name = nb::dict().release();
  for (const core::Option& option : core::schema()) {
    const nb::object name = nb::steal(PyUnicode_InternFromString(option.name.data()));
    rows_by_name[name] = schema.size();
    schema[name] = row(core::kKindNames.at(int(option.member.kind)), kContents.at(int(option.contents)),
                       kWritten.at(int(option.written)), tuple_of(option.choices));
  }
  module.attr("SCHEMA") = schema;
  module.attr("BACKENDS") = tuple_of(core::kBackendNames);
}

}  // namespace foveal::python
