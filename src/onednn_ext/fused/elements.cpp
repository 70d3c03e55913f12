// "gather_elements" and "scatter_elements": single elements along one axis, each picked by its own
// index. Both see the table as [outer, length, inner], and the index and the elements as
// [outer, picks, inner]. The index may be strided or broadcast.
#include "fused/grid.hpp"

namespace trainrt {
namespace {

// Operands: the source, the index, the destination.
class Elements : public Kernel {
 protected:
  enum { kSource, kIndex, kDestination };

  Elements(const Spec& spec, size_t table_operand, size_t elements_operand)
      : dtype_(spec[kSource].dtype) {
    const Dims& table = spec.dense(table_operand, dtype_).shape;
    const Dims& index = spec[kIndex].shape;
    require(spec[kIndex] && spec[kIndex].dtype == DType::kInt64 && table.size() == 3 &&
                index.size() == 3 && table[0] == index[0] && table[2] == index[2] &&
                spec.dense(elements_operand, dtype_).shape == index,
            "element indexing shapes");
    require(dtype_ == DType::kFloat32 || dtype_ == DType::kInt64 || dtype_ == DType::kBool,
            "element indexing type");
    length_ = table[1];
    outers_ = index[0];
    picks_ = index[1];
    inners_ = index[2];
    index_strides_ = spec[kIndex].strides;
  }

  // Calls body(source, destination) with pointers of the elements' type.
  void with_pointers(const Frame& frame, auto body) const {
    const auto as = [&]<class T>(T) { body(frame.at<T>(kSource), frame.at<T>(kDestination)); };
    dtype_ == DType::kFloat32 ? as(float{}) : dtype_ == DType::kInt64 ? as(int64_t{}) : as(char{});
  }

  // Calls visit(position in the table, position among the elements), up to the first bad index.
  void for_each_pick(const Frame& frame, Range outers, Range picks, Range inners,
                     auto visit) const {
    const int64_t* indices = frame.at<int64_t>(kIndex);
    const int64_t length = length_, count = picks_;
    const int64_t outer_stride = index_strides_[0], pick_stride = index_strides_[1];
    const auto walk = [&](int64_t width, Range columns, int64_t column_stride) {
      for (int64_t outer = outers.begin; outer < outers.end; ++outer) {
#pragma GCC unroll 4
        for (int64_t pick = picks.begin; pick < picks.end; ++pick) {
          for (int64_t column = columns.begin; column < columns.end; ++column) {
            const int64_t index =
                indices[outer * outer_stride + pick * pick_stride + column * column_stride];
            if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(length)) [[unlikely]] {
              return frame.report(FaultKind::kIndex, index, length);
            }
            visit((outer * length + index) * width + column,
                  (outer * count + pick) * width + column);
          }
        }
      }
    };
    // With these constants the innermost loop disappears, or is vectorised.
    if (inners_ == 1 && inners.size() == 1) return walk(1, {0, 1}, 0);
    if (index_strides_[2] == 0) return walk(inners_, inners, 0);
    walk(inners_, inners, index_strides_[2]);
  }

  DType dtype_;
  int64_t length_, outers_, picks_, inners_;
  Dims index_strides_;
};

class GatherElements final : public Elements {
 public:
  explicit GatherElements(const Spec& spec)
      : Elements(spec, kSource, kDestination), part_(spec.share, outers_, picks_) {}

  [[gnu::flatten]] void run(const Frame& frame) override {
    with_pointers(frame, [&](const auto* table, auto* elements) {
      for_each_pick(frame, part_.outer, part_.inner, {0, inners_},
                    [=](int64_t from, int64_t to) { elements[to] = table[from]; });
    });
  }

  std::string implementation() const override { return "gather_elements"; }

 private:
  GridPart part_;
};

// Changes the table in place. One thread makes all of the writes to a place, in the picks' order.
class ScatterElements final : public Elements {
 public:
  explicit ScatterElements(const Spec& spec)
      : Elements(spec, kDestination, kSource),
        adds_(spec.get("adds")),
        part_(spec.share, outers_, inners_, kLineFloats) {
    require(!adds_ || dtype_ == DType::kFloat32, "only floats can be added");
  }

  [[gnu::flatten]] void run(const Frame& frame) override {
    const auto scatter = [&](auto visit) {
      for_each_pick(frame, part_.outer, {0, picks_}, part_.inner, visit);
    };
    if (adds_) {
      float *elements = frame.at(kSource), *table = frame.at(kDestination);
      return scatter([=](int64_t to, int64_t from) { table[to] += elements[from]; });
    }
    with_pointers(frame, [&](const auto* elements, auto* table) {
      scatter([=](int64_t to, int64_t from) { table[to] = elements[from]; });
    });
  }

  std::string implementation() const override { return "scatter_elements"; }

 private:
  bool adds_;
  GridPart part_;
};

const bool registered = register_kernel<GatherElements>("gather_elements", Sharing::kDivides) &&
                        register_kernel<ScatterElements>("scatter_elements", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
