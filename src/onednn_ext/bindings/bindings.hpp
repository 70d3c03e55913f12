#pragma once

#include <pybind11/pybind11.h>

namespace trainrt {

void bind_program(pybind11::module_& module);
void bind_guards(pybind11::module_& module);

}  // namespace trainrt
