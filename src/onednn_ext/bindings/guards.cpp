// Checks, in a few nanoseconds each, that Python objects are as they were when they were watched.
#include <pybind11/numpy.h>

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace trainrt {
namespace {

// Numbers, strings and tuples are compared by value, since equal ones are rarely the same object.
bool equal(PyObject* now, const py::object& then) {
  if (now == then.ptr()) return true;
  if (!now || !then || Py_TYPE(now) != Py_TYPE(then.ptr())) return false;
  if (PyFloat_Check(now)) {  // by bits, so that NaN is itself and the zeros differ
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(now)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(then.ptr()));
  }
  if (PyTuple_Check(now) && !Py_TYPE(now)->tp_dictoffset) {
    const auto items = [](PyObject* tuple) {
      return std::span(PySequence_Fast_ITEMS(tuple), PyTuple_GET_SIZE(tuple));
    };
    return std::ranges::equal(items(now), items(then.ptr()), [](PyObject* a, PyObject* b) {
      return a == b || (!PyTuple_Check(a) && equal(a, py::reinterpret_borrow<py::object>(b)));
    });
  }
  return (PyLong_CheckExact(now) || PyBytes_CheckExact(now) || PyUnicode_CheckExact(now)) &&
         PyObject_RichCompareBool(now, then.ptr(), Py_EQ) == 1;
}

py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

// A dict itself, or the one behind a class that was defined in Python.
py::object dict_of(const py::object& names) {
  if (PyDict_Check(names.ptr())) return names;
  auto* type = reinterpret_cast<PyTypeObject*>(names.ptr());
  if (PyType_Check(names.ptr()) && type->tp_dict) return borrowed(type->tp_dict);
  throw py::type_error("expected a dict or a class");
}

// Null if the attribute is not set.
py::object attribute_of(const py::object& holder, const py::object& name) {
  PyObject* value = PyObject_GetAttr(holder.ptr(), name.ptr());
  if (!value) PyErr_Clear();
  return py::reinterpret_steal<py::object>(value);
}

// What can be assigned to make an object behave as another: a function's code and defaults, a
// class's bases, an instance's class and dict. The references are borrowed, and may be null.
std::array<PyObject*, 3> definition_of(PyObject* object) {
  if (PyFunction_Check(object)) {
    return {PyFunction_GET_CODE(object), PyFunction_GET_DEFAULTS(object),
            PyFunction_GET_KW_DEFAULTS(object)};
  }
  if (PyType_Check(object)) return {reinterpret_cast<PyTypeObject*>(object)->tp_mro};
  PyTypeObject* type = Py_TYPE(object);
  PyObject* dictionary = type->tp_dictoffset ? PyObject_GenericGetDict(object, nullptr) : nullptr;
  if (type->tp_dictoffset && !dictionary) throw py::error_already_set();
  Py_XDECREF(dictionary);  // the object still holds it
  return {reinterpret_cast<PyObject*>(type), dictionary};
}

bool is_contiguous(const py::array& array) {
  return array.flags() & (py::array::c_style | py::array::f_style);
}

std::string_view bytes_of(const py::array& array) {
  return {static_cast<const char*>(array.data()), static_cast<size_t>(array.nbytes())};
}

std::span<const py::ssize_t> shape_of(const py::array& array) {
  return {array.shape(), static_cast<size_t>(array.ndim())};
}

// A dict's keys and values, a list's items or a cell's contents. Stops when `visit` returns false.
template <class Visit>
bool visit_contents(PyObject* container, const Visit& visit) {
  if (PyCell_Check(container)) return visit(PyCell_GET(container));
  if (PyList_Check(container)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i) {
      if (!visit(PyList_GET_ITEM(container, i))) return false;
    }
    return true;
  }
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);) {
    if (!visit(key) || !visit(value)) return false;
  }
  return true;
}

// The objects that the garbage collector sees in `object`. Stops when `visit` returns false.
template <class Visit>
bool visit_referents(PyObject* object, Visit visit) {
  const traverseproc traverse = Py_TYPE(object)->tp_traverse;
  if (!PyObject_IS_GC(object) || !traverse) return true;
  const auto call = [](PyObject* referent, void* visitor) {
    return (*static_cast<Visit*>(visitor))(referent) ? 0 : 1;
  };
  return traverse(object, call, &visit) == 0;
}

class Guards {
 public:
  void watch_item(const py::object& names, const py::str& key) {
    const py::object dictionary = dict_of(names);
    items_.push_back({dictionary, key, borrowed(PyDict_GetItem(dictionary.ptr(), key.ptr()))});
  }

  void watch_keys(const py::object& names) {
    Contents keys{dict_of(names), {}};
    for (const auto& item : py::reinterpret_borrow<py::dict>(keys.container)) {
      keys.items.push_back(borrowed(item.first.ptr()));
    }
    keys_.push_back(std::move(keys));
  }

  void watch_definition(const py::object& object) {
    Definition definition{object, {}};
    std::ranges::transform(definition_of(object.ptr()), definition.parts.begin(), borrowed);
    definitions_.push_back(std::move(definition));
  }

  void watch_attribute(const py::object& holder, const py::str& name) {
    attributes_.push_back({holder, name, attribute_of(holder, name)});
  }

  void watch_bytes(const py::array& array) {
    if (!is_contiguous(array)) throw py::value_error("expected a contiguous array");
    const auto shape = shape_of(array);
    arrays_.push_back(
        {array, array.dtype(), {shape.begin(), shape.end()}, std::string(bytes_of(array))});
  }

  void watch_contents(const py::object& container) {
    PyObject* raw = container.ptr();
    if (!PyDict_Check(raw) && !PyList_Check(raw) && !PyCell_Check(raw)) {
      throw py::type_error("expected a dict, a list or a closure cell");
    }
    Contents contents{container, {}};
    visit_contents(raw, [&](PyObject* item) {
      contents.items.push_back(borrowed(item));
      return true;
    });
    containers_.push_back(std::move(contents));
  }

  void watch_referents(const py::object& object) {
    std::vector<PyObject*> referents;  // traversal may not change a reference count
    visit_referents(object.ptr(), [&](PyObject* referent) {
      referents.push_back(referent);
      return true;
    });
    Contents contents{object, {}};
    std::ranges::transform(referents, std::back_inserter(contents.items), borrowed);
    referrers_.push_back(std::move(contents));
  }

  void watch_check(const py::function& check) { checks_.push_back(check); }

  // Wherever `proxy` was watched, that value, or any object of that type, is accepted.
  void accept_instead(const py::object& proxy, const py::object& type_or_value) {
    proxies_.emplace_back(proxy, type_or_value);
  }

  bool hold() const {
    for (const auto& [dictionary, key, value] : items_) {
      if (!same(PyDict_GetItem(dictionary.ptr(), key.ptr()), value)) return false;
    }
    for (const auto& [dictionary, keys] : keys_) {
      if (PyDict_GET_SIZE(dictionary.ptr()) != std::ssize(keys)) return false;
      Py_ssize_t position = 0;
      for (const py::object& expected : keys) {
        PyObject* key = nullptr;
        PyDict_Next(dictionary.ptr(), &position, &key, nullptr);
        if (!equal(key, expected)) return false;
      }
    }
    for (const auto& [object, parts] : definitions_) {
      const auto is = [](PyObject* now, const py::object& then) { return now == then.ptr(); };
      if (!std::ranges::equal(definition_of(object.ptr()), parts, is)) return false;
    }
    for (const auto& [holder, name, value] : attributes_) {
      if (!same(attribute_of(holder, name).ptr(), value)) return false;
    }
    for (const Contents& contents : containers_) {
      const auto visit_all = [](PyObject* object, auto visit) {
        return visit_contents(object, visit);
      };
      if (!has_contents(contents, visit_all)) return false;
    }
    for (const Contents& contents : referrers_) {
      const auto visit_all = [](PyObject* object, auto visit) {
        return visit_referents(object, visit);
      };
      if (!has_contents(contents, visit_all)) return false;
    }
    for (const auto& [array, dtype, shape, bytes] : arrays_) {
      if (!array.dtype().is(dtype) || !std::ranges::equal(shape_of(array), shape)) return false;
      if (!is_contiguous(array) || bytes_of(array) != bytes) return false;
    }
    for (size_t i = 0; i < checks_.size(); ++i) {
      if (!py::bool_(checks_[i]())) return false;
    }
    return true;
  }

  // A module's guards refer back to the module, so the collector must see through them.
  int traverse(visitproc visit, void* arg) const {
    for (const auto* items : {&items_, &attributes_}) {
      for (const auto& [holder, key, value] : *items) {
        Py_VISIT(holder.ptr());
        Py_VISIT(value.ptr());
      }
    }
    for (const auto* containers : {&keys_, &containers_, &referrers_}) {
      for (const auto& [container, items] : *containers) {
        Py_VISIT(container.ptr());
        for (const py::object& item : items) Py_VISIT(item.ptr());
      }
    }
    for (const auto& [object, parts] : definitions_) {
      Py_VISIT(object.ptr());
      for (const py::object& part : parts) Py_VISIT(part.ptr());
    }
    for (const py::object& check : checks_) Py_VISIT(check.ptr());
    for (const auto& [proxy, type_or_value] : proxies_) Py_VISIT(proxy.ptr());
    return 0;
  }

 private:
  bool same(PyObject* now, const py::object& then) const {
    return equal(now, then) ||
           (now && std::ranges::any_of(proxies_, [&](const auto& proxy) {
              return proxy.first.is(then) &&
                     (proxy.second.is(py::type::handle_of(now)) || proxy.second.ptr() == now);
            }));
  }

  struct Item {
    py::object holder, key, value;
  };
  struct Array {
    py::array array;
    py::dtype dtype;
    std::vector<py::ssize_t> shape;
    std::string bytes;
  };
  struct Contents {
    py::object container;
    std::vector<py::object> items;
  };
  struct Definition {
    py::object object;
    std::array<py::object, 3> parts;
  };

  template <class VisitAll>
  bool has_contents(const Contents& contents, VisitAll visit_all) const {
    auto expected = contents.items.begin();
    const auto end = contents.items.end();
    const auto matches = [&](PyObject* item) { return expected != end && same(item, *expected++); };
    return visit_all(contents.container.ptr(), matches) && expected == end;
  }

  std::vector<Item> items_, attributes_;
  std::vector<Definition> definitions_;
  std::vector<Array> arrays_;
  std::vector<Contents> keys_, containers_, referrers_;
  std::vector<py::object> checks_;
  std::vector<std::pair<py::object, py::object>> proxies_;
};

void support_collector(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::cast<Guards&>(self).traverse(visit, arg)
                                                   : 0;
  };
  type.tp_clear = [](PyObject* self) {
    if (py::detail::is_holder_constructed(self)) std::exchange(py::cast<Guards&>(self), {});
    return 0;
  };
}

}  // namespace

void bind_guards(py::module_& module) {
  py::class_<Guards>(module, "Guards", py::custom_type_setup(support_collector))
      .def(py::init<>())
      .def("watch_item", &Guards::watch_item)
      .def("watch_keys", &Guards::watch_keys)
      .def("watch_definition", &Guards::watch_definition)
      .def("watch_attribute", &Guards::watch_attribute)
      .def("watch_bytes", &Guards::watch_bytes)
      .def("watch_contents", &Guards::watch_contents)
      .def("watch_check", &Guards::watch_check)
      .def("watch_referents", &Guards::watch_referents)
      .def("accept_instead", &Guards::accept_instead)
      .def("hold", &Guards::hold);
}

}  // namespace trainrt
