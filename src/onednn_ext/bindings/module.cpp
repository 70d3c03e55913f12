#include <dnnl.hpp>

#include "bindings/bindings.hpp"
#include "fused/fma_peak.hpp"
#include "fused/instructions.hpp"
#include "runtime/team.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
  module.doc() = "Runs the kernel programs that trainrt's compiler generates.";
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const dnnl::error& error) {
      PyErr_SetString(error.status == dnnl_out_of_memory ? PyExc_MemoryError : PyExc_RuntimeError,
                      error.what());
    } catch (const std::runtime_error&) {
      // pybind11 throws this when Python cannot allocate an object. The MemoryError stays set.
      if (!PyErr_Occurred() || !PyErr_ExceptionMatches(PyExc_MemoryError)) throw;
    }
  });
  trainrt::bind_program(module);
  trainrt::bind_guards(module);
  module.def("measure_fma_peak", &trainrt::measure_fma_peak, py::arg("threads"),
             py::call_guard<py::gil_scoped_release>());
  module.def("set_worker_stack_bytes", &trainrt::set_worker_stack_bytes, py::arg("size"));
  module.def("vector_target", &trainrt::vector_target);
  module.def("onednn_version", [] {
    const dnnl::version_t* version = dnnl::version();
    return py::str("{}.{}.{}").format(version->major, version->minor, version->patch);
  });
}
