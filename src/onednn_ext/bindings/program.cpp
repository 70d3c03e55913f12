// Program, as Python sees it: built from the compiler's plain data, and run on NumPy arrays.
#include "runtime/program.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <mutex>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace trainrt {
namespace {

// An extent is an int, or a symbolic expression that `sizes` maps to one.
int64_t extent(py::handle value, py::handle sizes) {
  return PyLong_Check(value.ptr()) ? value.cast<int64_t>() : sizes[value].cast<int64_t>();
}

Dims extents(const py::tuple& values, py::handle sizes) {
  Dims result;
  result.reserve(values.size());
  for (const py::handle value : values) result.push_back(extent(value, sizes));
  return result;
}

// Tuples hold extents, and lists hold names.
Attribute attribute(py::handle value, py::handle sizes) {
  if (PyUnicode_Check(value.ptr())) return value.cast<std::string>();
  if (PyFloat_Check(value.ptr())) return value.cast<double>();
  if (PyList_Check(value.ptr())) return value.cast<std::vector<std::string>>();
  if (PyTuple_Check(value.ptr())) return extents(value.cast<py::tuple>(), sizes);
  return extent(value, sizes);
}

// A view is (buffer, dtype, offset, shape, strides, ...).
Operand operand(py::handle view, py::handle sizes) {
  if (view.is_none()) return {};
  const auto fields = view.cast<py::tuple>();
  return {true, dtype_named(fields[1].cast<std::string_view>()), extent(fields[2], sizes),
          extents(fields[3], sizes), extents(fields[4], sizes)};
}

std::byte* memory_of(py::handle object, int64_t bytes, bool written) {
  require(py::isinstance<py::array>(object), "a block is not an array");
  const auto array = py::reinterpret_borrow<py::array>(object);
  require((array.flags() & py::array::c_style) && array.nbytes() >= bytes &&
              (!written || array.writeable()),
          "a block is strided, read-only or too small");
  return static_cast<std::byte*>(const_cast<void*>(array.data()));
}

// Blocks are numbered: the arena, the inputs, the outputs, then the arrays that outlive a call.
class PythonProgram {
 public:
  using ArraySpec = std::tuple<py::dtype, Dims, int>;  // and its phase, or -1 for all

  // A step is (kind, attributes, views, mode, phase, stage); `sizes` has one mapping a thread.
  PythonProgram(const py::list& steps, const py::list& sizes)
      : program_(static_cast<int>(sizes.size())) {
    for (const py::handle item : steps) {
      const auto fields = item.cast<py::tuple>();
      const auto views = fields[2].cast<py::tuple>();
      Step step{.specs = {},
                .buffers = {},
                .mode = static_cast<Mode>(fields[3].cast<int>()),
                .phase = fields[4].cast<int>(),
                .stage = fields[5].cast<int>()};
      for (const py::handle view : views) {
        step.buffers.push_back(view.is_none() ? -1 : view.cast<py::tuple>()[0].cast<int>());
      }
      for (const py::handle thread_sizes : sizes) {
        Spec& spec = step.specs.emplace_back();
        spec.kind = fields[0].cast<std::string>();
        for (const auto [name, value] : fields[1].cast<py::dict>()) {
          spec.attributes.emplace(name.cast<std::string>(), attribute(value, thread_sizes));
        }
        for (const py::handle view : views) spec.operands.push_back(operand(view, thread_sizes));
        if (step.mode == Mode::kLibrary) break;
      }
      program_.add(std::move(step));
    }
  }

  Dims scratch_bytes() const {
    Dims bytes;
    for (size_t step = 0; step < program_.size(); ++step)
      bytes.push_back(program_.scratch_bytes(step));
    return bytes;
  }
  int64_t workspace_bytes(size_t step) const { return program_.workspace_bytes(step); }
  std::string implementation(size_t step) const { return program_.implementation(step); }

  void place(const std::vector<std::tuple<int, int64_t, int64_t, int64_t>>& buffers,
             const std::vector<int>& scratch_buffers, int64_t arena_bytes,
             std::vector<ArraySpec> inputs, std::vector<ArraySpec> outputs,
             std::vector<py::array> persistent) {
    Dims block_bytes{arena_bytes};
    for (const auto* specs : {&inputs, &outputs}) {
      for (const auto& [dtype, shape, phase] : *specs) {
        block_bytes.push_back(dtype.itemsize() * Operand{.shape = shape, .strides = {}}.size());
      }
    }
    std::vector<std::byte*> blocks(block_bytes.size());
    for (const py::array& array : persistent) {
      block_bytes.push_back(array.nbytes());
      blocks.push_back(memory_of(array, 0, true));
    }
    std::vector<Placement> placements;
    for (const auto& buffer : buffers)
      placements.push_back(std::make_from_tuple<Placement>(buffer));
    program_.place(placements, scratch_buffers, block_bytes);
    block_bytes_ = std::move(block_bytes);
    blocks_ = std::move(blocks);
    inputs_ = std::move(inputs);
    outputs_ = std::move(outputs);
    persistent_ = std::move(persistent);
  }

  // Each of `counters` goes up by one when `phase` has run.
  void count_runs(int phase, std::vector<py::array> counters) {
    counted_phase_ = phase;
    counters_ = Counters(std::move(counters));
  }

  // Phase 0 runs only when one of `versions` differs from its stamp, and then sets the stamps.
  void prepare_when_changed(std::vector<py::array> versions, std::vector<py::array> stamps) {
    require(versions.size() == stamps.size(), "one stamp a version");
    versions_ = Counters(std::move(versions));
    stamps_ = Counters(std::move(stamps));
  }

  // Returns the new outputs of the phases in [first, last], or (step, kind, value, limit).
  py::object run(py::handle arena, const py::list& inputs, int first, int last,
                 std::optional<py::array_t<double>> seconds) {
    require(!blocks_.empty() && inputs.size() == inputs_.size(), "wrong number of inputs");
    std::vector<std::byte*> blocks = blocks_;
    blocks[0] = memory_of(arena, block_bytes_[0], true);
    size_t block = 1;
    std::vector<py::object> held;
    for (const auto& [dtype, shape, phase] : inputs_) {
      if (phase < 0 || (phase >= first && phase <= last)) {
        held.push_back(contiguous(inputs[block - 1], dtype));
        blocks[block] = memory_of(held.back(), block_bytes_[block], false);
      }
      ++block;
    }
    py::list outputs;
    for (const auto& [dtype, shape, phase] : outputs_) {
      if (phase >= first && phase <= last) {
        const py::array output(dtype, shape);
        blocks[block] = memory_of(output, 0, true);
        outputs.append(output);
      }
      ++block;
    }
    auto* timings = seconds ? memory_of(*seconds, program_.size() * sizeof(double), true) : nullptr;

    std::optional<StepFault> failure;
    {
      const py::gil_scoped_release release;
      const std::scoped_lock lock(mutex_);
      failure = run_phases(blocks, first, last, reinterpret_cast<double*>(timings));
    }
    if (!failure) return outputs;
    const auto [kind, value, limit] = failure->fault;
    return py::make_tuple(failure->step, static_cast<int>(kind), value, limit);
  }

 private:
  struct Counters {
    Counters() = default;
    explicit Counters(std::vector<py::array> owners) : arrays(std::move(owners)) {
      for (const py::array& array : arrays) {
        values.push_back(reinterpret_cast<int64_t*>(memory_of(array, sizeof(int64_t), true)));
      }
    }
    std::vector<py::array> arrays;
    std::vector<int64_t*> values;
  };

  // The array itself if kernels can read it as it is, or else a converted copy.
  static py::object contiguous(py::handle array, const py::dtype& dtype) {
    using Api = py::detail::npy_api;
    PyObject* converted = Api::get().PyArray_FromAny_(
        array.ptr(), dtype.inc_ref().ptr(), 0, 0,
        Api::NPY_ARRAY_C_CONTIGUOUS_ | Api::NPY_ARRAY_ALIGNED_ | Api::NPY_ARRAY_FORCECAST_,
        nullptr);
    if (!converted) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(converted);
  }

  std::optional<StepFault> run_phases(std::span<std::byte* const> blocks, int first, int last,
                                      double* seconds) {
    const auto equal = [](const int64_t* a, const int64_t* b) { return *a == *b; };
    if (first == 0 && !std::ranges::equal(versions_.values, stamps_.values, equal)) {
      if (auto failure = program_.run(blocks, 0, 0)) return failure;
      for (size_t i = 0; i < stamps_.values.size(); ++i) *stamps_.values[i] = *versions_.values[i];
    }
    if (auto failure = program_.run(blocks, std::max(first, 1), last, seconds)) return failure;
    if (first <= counted_phase_ && counted_phase_ <= last) {
      for (int64_t* counter : counters_.values) ++*counter;
    }
    return std::nullopt;
  }

  Program program_;
  std::mutex mutex_;  // kernels hold state while they run
  Dims block_bytes_;
  std::vector<std::byte*> blocks_;
  std::vector<ArraySpec> inputs_, outputs_;
  std::vector<py::array> persistent_;
  int counted_phase_ = 0;
  Counters counters_, versions_, stamps_;
};

}  // namespace

void bind_program(py::module_& module) {
  py::class_<PythonProgram>(module, "Program")
      .def(py::init<const py::list&, const py::list&>())
      .def("scratch_bytes", &PythonProgram::scratch_bytes)
      .def("workspace_bytes", &PythonProgram::workspace_bytes)
      .def("implementation", &PythonProgram::implementation)
      .def("place", &PythonProgram::place)
      .def("count_runs", &PythonProgram::count_runs)
      .def("prepare_when_changed", &PythonProgram::prepare_when_changed)
      .def("run", &PythonProgram::run);
}

}  // namespace trainrt
