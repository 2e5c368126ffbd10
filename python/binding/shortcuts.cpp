// Steps that every eager call runs, and that would cost it microseconds in Python.
#include <optional>

#include "arrays.h"
#include "call.h"
#include "module.h"

namespace foveal::python {
namespace {

namespace nb = nanobind;

// Bound by hand, since nanobind would gather the keywords in a dict first.
PyObject* add_keywords(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t positional, PyObject* names) {
  if (positional != 1 || names == nullptr) return PyErr_Format(PyExc_TypeError, "pass a dict, and keywords");
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* value = arguments[1 + i];
    if (value != Py_None && PyDict_SetItem(arguments[0], PyTuple_GET_ITEM(names, i), value) != 0) return nullptr;
  }
  Py_RETURN_NONE;
}

bool add_fields(const nb::dict& options, nb::handle object, const nb::tuple& group) {
  const nb::handle known_classes = group[0], names = group[1];
  if (PySequence_Contains(known_classes.ptr(), object.type().ptr()) != 1) return false;
  int required = nb::cast<int>(group[2]);
  for (const auto [field, value] : nb::steal<nb::dict>(PyObject_GenericGetDict(object.ptr(), nullptr))) {
    const bool is_required = required-- > 0;
    if (value.is_none() || value.is(Py_False)) {
      if (is_required) return false;
    } else if (PyObject* name = PyDict_GetItemWithError(names.ptr(), field.ptr())) {
      if (PyDict_SetItem(options.ptr(), name, value.ptr()) != 0) throw nb::python_error();
    }
  }
  return true;
}

nb::list names_to_convert(const nb::dict& options, const nb::dict& dtypes) {
  static const nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::list names;
  for (const auto [name, value] : options) {
    const nb::handle wanted = PyDict_GetItemWithError(dtypes.ptr(), name.ptr());
    if (wanted && (wanted.is_none() || !nb::getattr(value, dtype, nb::none()).is(wanted))) names.append(name);
  }
  return names;
}

bool any_unusual(const nb::tuple& operands, const nb::dict& options, const nb::tuple& plain_types,
                 bool records_gradients) {
  const nb::handle tensor = plain_types[0], parameter = plain_types[1];
  static const nb::handle is_neg = nb::getattr(tensor, "is_neg").release();
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  const auto is_plain = [&](nb::handle x) { return x.type().is(tensor) || x.type().is(parameter); };
  const auto is_unusual = [&](nb::handle x) {
    if (!is_plain(x)) return PyType_IsSubtype(Py_TYPE(x.ptr()), reinterpret_cast<PyTypeObject*>(tensor.ptr())) != 0;
    const nb::object is_negated = nb::steal(PyObject_CallOneArg(is_neg.ptr(), x.ptr()));
    if (!is_negated.is_valid()) throw nb::python_error();
    return is_negated.is(Py_True) || (records_gradients && nb::getattr(x, requires_grad).is(Py_True));
  };
  for (const nb::handle operand : operands) {
    if (is_unusual(operand)) return true;
  }
  for (const auto [name, value] : options) {
    // Integers have no gradients, and torch negates lazily only the imaginary part of a conjugated complex tensor.
    if (is_plain(value) && holds_indices(name)) continue;
    if (is_unusual(value)) return true;
  }
  return false;
}

enum Likeness { kUnlike, kLikeButForStrides, kLike };

int result_likeness(nb::handle q, nb::handle v) {
  const std::optional<nb::dlpack::dltensor> a = lent_view(q), b = lent_view(v);
  if (!a || !b || a->ndim == 0 || b->ndim == 0 || a->dtype.bits <= 8) return kUnlike;
  if (a->shape[a->ndim - 1] != b->shape[b->ndim - 1]) return kUnlike;
  for (std::int64_t axis = a->ndim - 1, stride = 1; axis >= 0; stride *= a->shape[axis--]) {
    if (a->strides[axis] != stride) return kLikeButForStrides;
  }
  return kLike;
}

}  // namespace

void define_shortcuts(nb::module_& module) {
  static PyMethodDef method{"add_keywords", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(add_keywords)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  module.attr("add_keywords") = nb::steal(PyCFunction_New(&method, nullptr));
  module.def("add_fields", add_fields);
  module.def("names_to_convert", names_to_convert);
  module.def("any_unusual", any_unusual);
  module.def("result_likeness", result_likeness, nb::arg(), nb::arg().none());
}

}  // namespace foveal::python
