#include "fused/attention/heads.hpp"

#include "fused/instructions.hpp"

namespace trainrt::attention {
namespace {

int64_t extent_from_end(const Operand& operand, size_t place) {
  require(operand.shape.size() >= 2, "attention takes matrices");
  return operand.shape[operand.shape.size() - place];
}

}  // namespace

HeadsKernel::HeadsKernel(const Spec& spec, double sharing_cost)
    : operands_(spec.operands),
      queries_(extent_from_end(spec[kQuery], 2)),
      keys_(extent_from_end(spec[kKey], 2)),
      width_(extent_from_end(spec[kQuery], 1)),
      value_width_(extent_from_end(spec[kValue], 1)),
      share_(spec.share),
      causal_(spec.get("causal")) {
  require_shape(kQuery, queries_, width_);
  require_shape(kKey, keys_, width_);
  require_shape(kValue, keys_, value_width_);
  require(spec.dense(kScale).size() == 1, "attention takes one scale");
  key_panels_ = reserve_panels(width_);
  scores_ = reserve(kQueryBlock * kKeyStride);
  for (size_t i = kMasks; i <= kUniform; ++i) {
    if (!spec[i]) continue;
    require_shape(i, queries_, keys_);
    loads_[i] = find_tile_load(spec[i].dtype);
    // Whole vectors are read from its last row.
    loaded_[i] = reserve(kQueryBlock * kKeyBlock + kLineFloats);
  }

  int64_t heads = 1;
  for (size_t axis = 0; axis + 2 < spec[kQuery].shape.size(); ++axis) {
    heads *= spec[kQuery].shape[axis];
  }
  // Heads that do not divide among the team are shared, if that beats leaving threads idle.
  int64_t shared = heads % share_.count;
  if (shared * sharing_cost >= share_.count || queries_ <= kQueryBlock) shared = 0;
  own_heads_ = share_.of(heads - shared);
  shared_heads_ = {heads - shared, heads};
}

std::string HeadsKernel::implementation() const { return "attention:" + vector_target(); }

void HeadsKernel::require_shape(size_t index, int64_t rows, int64_t columns) const {
  const Operand& operand = operands_.at(index);
  if (!operand) return;
  Dims expected = operands_[kQuery].shape;
  expected.end()[-2] = rows;
  expected.back() = columns;
  const bool by_tiles = index >= kMasks && index <= kUniform;
  require(operand.shape == expected &&
              (by_tiles || operand.strides.back() == 1 || columns == 1 || operand.size() == 0),
          "attention shapes");
}

int64_t HeadsKernel::offset(size_t index, int64_t head) const {
  const Operand& operand = operands_[index];
  int64_t position = 0;
  for (size_t axis = operand.shape.size() - 2; axis-- > 0; head /= operand.shape[axis]) {
    position += head % operand.shape[axis] * operand.strides[axis];
  }
  return position;
}

Matrix HeadsKernel::matrix(const Frame& frame, size_t operand, int64_t head) const {
  if (!operands_[operand]) return {};
  return {frame.at(operand) + offset(operand, head), operands_[operand].strides.end()[-2]};
}

Matrix HeadsKernel::load(const Frame& frame, size_t index, int64_t head, Range queries,
                         Range keys) const {
  const Operand& operand = operands_[index];
  if (!operand) return {};
  const int64_t row_stride = operand.strides.end()[-2], column_stride = operand.strides.back();
  const int64_t start = offset(index, head) + queries.begin * row_stride +
                        keys.begin * column_stride +
                        (item_bytes(operand.dtype) ? 0 : operand.offset);
  if (index != kUniform && operand.dtype == DType::kFloat32 && column_stride == 1) {
    return {frame.at(index) + start, row_stride};
  }
  const Tile tile{row_stride ? queries.size() : 1, keys.size(), row_stride, column_stride, start};
  loads_[index](frame.at<void>(index), tile, loaded_[index].in(frame));
  return {loaded_[index].in(frame), row_stride ? keys.size() : 0};
}

Scores HeadsKernel::score(const Frame& frame, int64_t head, Range queries, Range keys,
                          Matrix scaled_queries) const {
  Scores scores{.values = {scores_.in(frame), kKeyStride},
                .rows = queries.size(),
                .columns = keys.size(),
                .diagonal = causal_ ? queries.begin - keys.begin : keys.size(),
                .uniform = load(frame, kUniform, head, queries, keys),
                .probability = probability(frame)};
  for (size_t i = 0; i < scores.masks.size(); ++i) {
    scores.masks[i] = load(frame, kMasks + i, head, queries, keys);
    scores.is_boolean[i] = operands_[kMasks + i].dtype == DType::kBool;
  }
  multiply(queries.size(), keys.size(), width_, scaled_queries,
           panel(key_panels_.in(frame), width_, keys), scores.values);
  return scores;
}

}  // namespace trainrt::attention
