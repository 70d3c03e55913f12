#include "fused/recurrent/schedule.hpp"

#include <algorithm>
#include <numeric>

namespace trainrt {
namespace {

constexpr int64_t kBlockSizes = 8;
constexpr int64_t kStepSizes = 16;

Dims multiples_up_to(int64_t granule, int64_t limit) {
  Dims sizes;
  for (int64_t size = granule; size < limit; size += granule) sizes.push_back(size);
  sizes.push_back(limit);
  return sizes;
}

}  // namespace

Sequence::Sequence(const Operand& operand) {
  if (!operand) return;
  const size_t rank = operand.shape.size();
  require(operand.dtype == DType::kFloat32 && (rank == 2 || rank == 3) &&
              (operand.strides.back() == 1 || operand.shape.back() <= 1 || operand.size() == 0),
          "a sequence's features must be dense floats");
  time_stride = rank == 3 ? operand.strides[0] : 0;
  sample_stride = operand.strides[rank - 2];
}

Schedule::Schedule(int64_t time, int64_t batch, bool ragged, bool reverse, int64_t block_rows)
    : time_(time), ragged_(ragged), reverse_(reverse), running_(time, batch) {
  for (int64_t sample = 0; sample < batch; ++sample) lanes_.push_back({sample, time});
  const int64_t rows = std::max<int64_t>(batch, 1);
  const int64_t limit = std::max(block_rows, rows), granule = ceil_div(limit, kBlockSizes);
  if (ragged) {
    block_rows_ = std::min(limit, round_up(time * rows, granule));
    block_sizes_ = multiples_up_to(granule, block_rows_);
    step_sizes_ = multiples_up_to(ceil_div(rows, kStepSizes), rows);
    return;
  }
  block_rows_ = std::clamp<int64_t>(time, 1, limit / rows) * rows;
  const int64_t tail = round_up(time * rows % block_rows_, granule);
  if (tail > 0 && tail < block_rows_) block_sizes_.push_back(tail);
  block_sizes_.push_back(block_rows_);
  step_sizes_ = {rows};
}

bool Schedule::start(const Frame& frame, const int64_t* lengths) {
  if (!ragged_) return true;
  for (int64_t sample = 0; sample < std::ssize(lanes_); ++sample) {
    lanes_[sample] = {sample, lengths[sample]};
    if (lanes_[sample].length < 1 || lanes_[sample].length > time_) {
      frame.report(FaultKind::kLength, lanes_[sample].length, time_);
      return false;
    }
  }
  std::ranges::sort(lanes_, {},
                    [](const Lane& lane) { return std::pair(-lane.length, lane.sample); });
  int64_t rows = std::ssize(lanes_);
  for (int64_t index = 0; index < steps(); ++index) {
    while (lanes_[rows - 1].length <= index) --rows;
    running_[index] = rows;
  }
  return true;
}

Range Schedule::block_from(int64_t begin) const {
  int64_t end = begin;
  for (int64_t rows = 0; end < steps() && rows + running_[end] <= block_rows_;) {
    rows += running_[end++];
  }
  return {begin, end};
}

Range Schedule::block_until(int64_t end) const {
  int64_t begin = end;
  for (int64_t rows = 0; begin > 0 && rows + running_[begin - 1] <= block_rows_;) {
    rows += running_[--begin];
  }
  return {begin, end};
}

int64_t Schedule::rows_in(Range block) const {
  return std::reduce(running_.begin() + block.begin, running_.begin() + block.end);
}

int64_t Schedule::block_capacity() const { return block_rows_ + (ragged_ ? step_sizes_[0] : 0); }

void Schedule::zero_padding(const Sequence& sequence, int64_t width) const {
  if (!sequence.data) return;
  for (const Lane& lane : lanes_) {
    for (int64_t time = lane.length; time < time_; ++time) {
      std::fill_n(sequence.row(time, lane.sample), width, 0.0f);
    }
  }
}

void copy_or_zero(const float* from, int64_t width, float* to) {
  from ? std::copy_n(from, width, to) : std::fill_n(to, width, 0.0f);
}

}  // namespace trainrt
