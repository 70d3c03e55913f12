#include "runtime/kernel.hpp"

#include <algorithm>
#include <stdexcept>

#include "runtime/headroom.hpp"
#include "runtime/team.hpp"

namespace trainrt {
namespace {

struct Registration {
  Sharing sharing;
  KernelFactory factory;
};

std::map<std::string, Registration>& registry() {
  static std::map<std::string, Registration> kernels;
  return kernels;
}

}  // namespace

void require(bool condition, std::string_view what) {
  if (!condition) throw std::invalid_argument("invalid kernel program: " + std::string(what));
}

DType dtype_named(std::string_view name) {
  static const std::map<std::string_view, DType> dtypes = {
      {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"int64", DType::kInt64},
      {"bool", DType::kBool},       {"float64", DType::kFloat64},   {"iota", DType::kIota},
      {"uniform", DType::kUniform}};
  const auto found = dtypes.find(name);
  require(found != dtypes.end(), "unknown dtype");
  return found->second;
}

int64_t item_bytes(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return 1;
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    default:
      return 0;
  }
}

int64_t Operand::size() const {
  int64_t elements = 1;
  for (const int64_t extent : shape) elements *= extent;
  return elements;
}

bool Operand::is_dense() const {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return size() == 0;
    expected *= shape[axis];
  }
  return true;
}

Range Share::of(int64_t total, int64_t granule) const {
  const int64_t pieces = ceil_div(total, granule);
  const auto boundary = [&](int part) { return std::min(total, pieces * part / count * granule); };
  return {boundary(index), boundary(index + 1)};
}

const Operand& Spec::dense(size_t index, DType dtype) const {
  const Operand& operand = operands.at(index);
  require(operand && operand.dtype == dtype && operand.is_dense(),
          "an operand is absent, strided or of the wrong type");
  return operand;
}

bool register_factory(std::string kind, Sharing sharing, KernelFactory factory) {
  return registry().emplace(std::move(kind), Registration{sharing, factory}).second;
}

std::unique_ptr<Kernel> make_kernel(Spec spec) {
  const auto found = registry().find(spec.kind);
  require(found != registry().end(), "unknown kernel");
  if (found->second.sharing == Sharing::kOneThread) {
    if (spec.share.index != 0) return nullptr;
    spec.share = {};
  }
  // A oneDNN primitive is made for the thread count in force.
  const LibraryThreads threads(spec.library_threads);
  return translate_bad_alloc([&] { return found->second.factory(spec); });
}

}  // namespace trainrt
