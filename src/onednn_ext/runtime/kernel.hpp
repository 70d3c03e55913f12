// What every kernel is made from (a Spec) and what it runs on (a Frame).
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace trainrt {

using Dims = std::vector<int64_t>;

// kIota and kUniform have no memory: an element is computed from its position.
enum class DType { kFloat32, kBFloat16, kInt64, kBool, kFloat64, kIota, kUniform };

DType dtype_named(std::string_view name);
// Bytes per element, and 0 for the computed types.
int64_t item_bytes(DType dtype);

void require(bool condition, std::string_view what);

constexpr int64_t kCacheLine = 64;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A strided view, counted in elements. The pointer in a Frame already includes the offset.
struct Operand {
  bool present = false;
  DType dtype = DType::kFloat32;
  int64_t offset = 0;
  Dims shape;
  Dims strides;

  explicit operator bool() const { return present; }
  int64_t size() const;
  bool is_dense() const;
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
};

// One thread's part in a kernel that the team runs together.
struct Share {
  int index = 0;
  int count = 1;
  // This thread's part of [0, total), cut at multiples of `granule`.
  Range of(int64_t total, int64_t granule = 1) const;
};

using Attribute = std::variant<int64_t, double, std::string, Dims, std::vector<std::string>>;

struct Spec {
  std::string kind;
  std::map<std::string, Attribute, std::less<>> attributes;
  std::vector<Operand> operands;  // inputs, then outputs
  Share share;
  int library_threads = 1;  // how many threads oneDNN itself may use

  template <class T = int64_t>
  const T& get(std::string_view name) const {
    const auto found = attributes.find(name);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    if (!value) require(false, kind + " needs the attribute " + std::string(name));
    return *value;
  }
  // The operand, checked to be present, dense and of this type.
  const Operand& dense(size_t index, DType dtype = DType::kFloat32) const;
  const Operand& operator[](size_t index) const { return operands.at(index); }
};

enum class FaultKind { kNone, kIndex, kLength, kNotFinite, kDivisionByZero };

// Bad data that a kernel met. The program stops after that stage, so it does not commit.
struct Fault {
  FaultKind kind = FaultKind::kNone;
  int64_t value = 0;
  int64_t limit = 0;
};

struct Frame {
  void* const* operands;  // null where an operand is absent
  std::byte* scratch;
  Fault* fault;

  template <class T = float>
  T* at(size_t index) const {
    return static_cast<T*>(operands[index]);
  }
  void report(FaultKind kind, int64_t value = 0, int64_t limit = 0) const {
    if (fault->kind == FaultKind::kNone) *fault = {kind, value, limit};
  }
};

// A typed piece of a kernel's scratch memory.
template <class T>
struct ScratchPiece {
  int64_t offset = 0;
  T* in(const Frame& frame) const { return reinterpret_cast<T*>(frame.scratch + offset); }
};

// One op, configured for one shape and one thread.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Frame& frame) = 0;
  virtual std::string implementation() const = 0;
  // The size of an output whose layout only oneDNN knows.
  virtual int64_t workspace_bytes() const { return 0; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

 protected:
  template <class T = float>
  ScratchPiece<T> reserve(int64_t count) {
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return {std::exchange(scratch_bytes_, scratch_bytes_ + bytes)};
  }

 private:
  int64_t scratch_bytes_ = 0;
};

// Whether a kernel divides its work by Spec::share. If not, the team's first thread runs it.
enum class Sharing { kDivides, kOneThread };

using KernelFactory = std::unique_ptr<Kernel> (*)(const Spec&);
bool register_factory(std::string kind, Sharing sharing, KernelFactory factory);

template <class K>
bool register_kernel(std::string kind, Sharing sharing) {
  return register_factory(std::move(kind), sharing, [](const Spec& spec) {
    return std::unique_ptr<Kernel>(std::make_unique<K>(spec));
  });
}

// Null where this thread has no part in the kernel.
std::unique_ptr<Kernel> make_kernel(Spec spec);

}  // namespace trainrt
