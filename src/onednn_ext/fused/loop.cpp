// The "loop" kernel: a chain of elementwise instructions and reductions over strided operands.
// It works on tiles that fit the first-level cache, so that the chain reads and writes memory once.
//
// Values are numbered: the inputs, then each instruction's result. Attributes:
//   shape         the iteration space; every operand has its rank, and extent 1 where broadcast
//   instructions  their names
//   arguments     three value numbers for each, -1 where unused
//   results       the value that each output receives
//   reductions    for each output, "" or how it is reduced
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "fused/instructions.hpp"
#include "fused/loop_nest.hpp"
#include "fused/tiles.hpp"
#include "runtime/stack.hpp"

namespace trainrt {
namespace {

constexpr size_t kMaxValues = 96;
static_assert(kMaxValues * (kTileElements * sizeof(int64_t) + kCacheLine) <
                  kRequiredStackBytes - (128 << 10),
              "the registers must fit the stack, with room for the other frames");

class Loop final : public Kernel {
 public:
  explicit Loop(const Spec& spec)
      : inputs_(spec.operands.size() - spec.get<Dims>("results").size()),
        nest_(spec.get<Dims>("shape"), spec.operands, inputs_, spec.share),
        index_(nest_.axes.size()) {
    const int64_t least_rows =
        nest_.transposes ? std::clamp<int64_t>(nest_.axes.end()[-2].extent, 1, kLineFloats) : 1;
    const int64_t most_columns = kTileElements / least_rows / kLineFloats * kLineFloats;
    columns_ = std::clamp<int64_t>(nest_.axes.back().extent, 1, most_columns);
    rows_ = std::clamp<int64_t>(nest_.axes.end()[-2].extent, 1, kTileElements / columns_);
    for (size_t i = 0; i < spec.operands.size(); ++i) add_port(spec, i);
    add_instructions(spec);
    // The extra line keeps the registers out of each other's cache sets.
    register_bytes_ = round_up(rows_ * columns_ * sizeof(int64_t), kCacheLine) + kCacheLine;
  }

  void run(const Frame& frame) override {
    if (nest_.idle) return;
    for (Port& port : ports_) {
      port.position = port.start;
      port.loaded = -1;
      if (port.reduces) clear_totals(port, frame);
    }
    // On the stack, which is warm, and where every loop finds the same addresses.
    auto* registers = static_cast<std::byte*>(
        __builtin_alloca_with_align(register_count_ * register_bytes_, 8 * kCacheLine));
    if (std::ranges::none_of(nest_.axes, [](const auto& axis) { return axis.extent == 0; })) {
      // With hoisted rows the planes share cache lines, so each band of rows visits all of them.
      const int64_t height = nest_.axes.end()[-2].extent;
      const int64_t band = nest_.hoists_rows ? rows_ : height;
      for (int64_t row = 0; row < height; row += band) {
        do {
          run_plane(frame, registers, {row, std::min(row + band, height)});
        } while (next_plane());
      }
    }
    for (size_t i = inputs_; i < ports_.size(); ++i) {
      if (ports_[i].reduces) write_totals(i, frame);
    }
  }

  std::string implementation() const override { return "loop:" + vector_target(); }

 private:
  struct Run {
    int64_t extent, stride;
  };
  // An operand, or for a reduced output its accumulators.
  struct Port {
    DType dtype;
    Dims strides;
    int64_t start = 0;
    bool direct = false;  // a tile is dense, so instructions use it where it lies
    TileLoad load = nullptr;
    TileStore store = nullptr;
    int64_t value = 0;
    bool reduces = false;
    int identity = 0;  // the sign of the infinity that the accumulators start from
    int64_t total_count = 0;
    ScratchPiece<double> totals{};
    std::vector<Run> layout{};  // where the totals go in the output, innermost first
    int64_t position = 0;
    int64_t loaded = -1;  // the start of the whole tile that its register holds
  };
  struct Operation {
    Instruction instruction;
    std::array<int64_t, 3> arguments;
    int64_t register_index = 0;
    int64_t direct_output = -1;
  };

  void add_port(const Spec& spec, size_t operand) {
    Port port{spec[operand].dtype, {}, nest_.starts[operand]};
    for (const auto& axis : nest_.axes) port.strides.push_back(axis.strides[operand]);
    port.direct = (port.dtype == DType::kFloat32 || port.dtype == DType::kInt64) &&
                  (columns_ == 1 || port.strides.back() == 1) &&
                  (rows_ == 1 || port.strides.end()[-2] == columns_);
    if (operand < inputs_) {
      port.load = find_tile_load(port.dtype);
      if (item_bytes(port.dtype) == 0) port.start += spec[operand].offset;
    } else {
      port.value = spec.get<Dims>("results")[operand - inputs_];
      const auto& reduction =
          spec.get<std::vector<std::string>>("reductions").at(operand - inputs_);
      port.store = find_tile_store(port.dtype);
      if (!reduction.empty()) use_accumulators(port, reduction);
    }
    ports_.push_back(std::move(port));
  }

  void use_accumulators(Port& port, const std::string& reduction) {
    require(port.dtype == DType::kFloat32 || port.dtype == DType::kInt64, "reduced type");
    port.reduces = true;
    port.direct = false;
    port.identity = reduction == "sum" ? 0 : reduction == "max" ? -1 : 1;
    port.store = find_tile_reduction(reduction, port.dtype);
    port.start = 0;
    port.total_count = 1;
    // The totals are dense along a tile's columns, and otherwise in the output's order.
    std::vector<size_t> axes(nest_.axes.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    std::ranges::stable_sort(axes.begin() + 1, axes.end(), {},
                             [&](size_t axis) { return port.strides[axis]; });
    for (const size_t axis : axes) {
      if (port.strides[axis] == 0) continue;
      const Run run{nest_.axes[axis].extent, std::exchange(port.strides[axis], port.total_count)};
      port.total_count *= run.extent;
      Run* inner = port.layout.empty() ? nullptr : &port.layout.back();
      if (inner && run.stride == inner->extent * inner->stride) {
        inner->extent *= run.extent;
      } else {
        port.layout.push_back(run);
      }
    }
    if (port.layout.empty()) port.layout.push_back({1, 1});
    port.totals = reserve<double>(port.total_count);
  }

  void add_instructions(const Spec& spec) {
    const auto& names = spec.get<std::vector<std::string>>("instructions");
    const Dims& arguments = spec.get<Dims>("arguments");
    const int64_t inputs = inputs_, values = inputs + std::ssize(names);
    require(values <= int64_t{kMaxValues} && arguments.size() == 3 * names.size(), "loop size");
    Dims last_use(values, -1);
    for (int64_t value = inputs; value < values; ++value) {
      Operation operation{find_instruction(names[value - inputs]), {}};
      for (size_t i = 0; i < 3; ++i) {
        const int64_t argument = arguments[3 * (value - inputs) + i];
        require(argument < value && (i > 0 || argument >= 0), "an argument is not yet computed");
        operation.arguments[i] = argument < 0 ? operation.arguments[0] : argument;
        last_use[operation.arguments[i]] = value;
      }
      operations_.push_back(operation);
    }
    for (size_t i = inputs_; i < ports_.size(); ++i) {
      Port& port = ports_[i];
      last_use.at(port.value) = values;
      port.direct =
          port.direct && port.value >= inputs && operations_[port.value - inputs].direct_output < 0;
      if (port.direct) operations_[port.value - inputs].direct_output = i;
    }
    // Inputs keep their registers, so that a broadcast one is loaded once.
    Dims busy_until;
    for (int64_t value = inputs; value < values; ++value) {
      auto free = std::ranges::find_if(busy_until, [&](int64_t use) { return use < value; });
      if (free == busy_until.end()) free = busy_until.insert(free, 0);
      *free = last_use[value];
      operations_[value - inputs].register_index = inputs + (free - busy_until.begin());
    }
    register_count_ = inputs + std::ssize(busy_until);
  }

  // Steps through all axes but the last two.
  bool next_plane() {
    for (size_t axis = nest_.axes.size() - 2; axis-- > 0;) {
      const bool wraps = ++index_[axis] == nest_.axes[axis].extent;
      for (Port& port : ports_)
        port.position += port.strides[axis] * (wraps ? 1 - index_[axis] : 1);
      if (!wraps) return true;
      index_[axis] = 0;
    }
    return false;
  }

  void run_plane(const Frame& frame, std::byte* registers, Range band) {
    const int64_t width = nest_.axes.back().extent;
    for (int64_t row = band.begin; row < band.end; row += rows_) {
      for (int64_t column = 0; column < width; column += columns_) {
        run_tile(frame, registers, {row, std::min(row + rows_, band.end)},
                 {column, std::min(column + columns_, width)});
      }
    }
  }

  void run_tile(const Frame& frame, std::byte* registers, Range rows, Range columns) {
    const int64_t count = rows.size() * columns.size();
    const auto tile_of = [&](const Port& port) {
      const int64_t row_stride = port.strides.end()[-2], column_stride = port.strides.back();
      return Tile{rows.size(), columns.size(), row_stride, column_stride,
                  port.position + rows.begin * row_stride + columns.begin * column_stride};
    };
    const auto address_of = [&](size_t i) {
      const int64_t item = ports_[i].dtype == DType::kInt64 ? sizeof(int64_t) : sizeof(float);
      return frame.at<std::byte>(i) + tile_of(ports_[i]).start * item;
    };

    void* values[kMaxValues];
    for (size_t i = 0; i < inputs_; ++i) {
      Port& port = ports_[i];
      values[i] = port.direct ? address_of(i) : registers + i * register_bytes_;
      if (port.direct) continue;
      // A smaller tile with the same start is a prefix of a whole one, unless its rows are shorter
      // and differ from each other.
      const Tile tile = tile_of(port);
      const bool is_prefix = tile.columns == columns_ || tile.rows == 1 ||
                             (port.strides.end()[-2] == 0 && port.strides.back() == 0);
      if (tile.start == port.loaded && is_prefix) continue;
      port.load(frame.at<void>(i), tile, values[i]);
      port.loaded = count == rows_ * columns_ ? tile.start : -1;
    }
    void** result = values + inputs_;
    for (const auto& [instruction, arguments, register_index, output] : operations_) {
      *result = output < 0 ? registers + register_index * register_bytes_ : address_of(output);
      if (!instruction(*result++, values[arguments[0]], values[arguments[1]], values[arguments[2]],
                       count)) {
        frame.report(FaultKind::kDivisionByZero);
      }
    }
    for (size_t i = inputs_; i < ports_.size(); ++i) {
      const Port& port = ports_[i];
      if (port.direct) continue;
      port.store(values[port.value], tile_of(port),
                 port.reduces ? port.totals.in(frame) : frame.at<void>(i));
    }
  }

  static void clear_totals(const Port& port, const Frame& frame) {
    if (port.dtype == DType::kInt64) {
      const int64_t bound = std::numeric_limits<int64_t>::max();
      std::fill_n(reinterpret_cast<int64_t*>(port.totals.in(frame)), port.total_count,
                  port.identity < 0 ? -bound - 1 : port.identity * bound);
    } else {
      std::fill_n(port.totals.in(frame), port.total_count,
                  port.identity ? port.identity * std::numeric_limits<double>::infinity() : 0.0);
    }
  }

  // Rounds the accumulators to the output's type, one innermost run at a time.
  void write_totals(size_t operand, const Frame& frame) const {
    alignas(kCacheLine) std::byte rounded[kTileElements * sizeof(int64_t)];
    const Port& port = ports_[operand];
    const TileLoad load =
        find_tile_load(port.dtype == DType::kInt64 ? port.dtype : DType::kFloat64);
    const TileStore store = find_tile_store(port.dtype);
    for (int64_t done = 0; done < port.total_count;) {
      const auto [length, step] = port.layout.front();
      Tile tile{1, std::min(length - done % length, kTileElements), 0, step, nest_.starts[operand]};
      int64_t rest = done;
      for (const auto [extent, stride] : port.layout) {
        tile.start += rest % extent * stride;
        rest /= extent;
      }
      load(port.totals.in(frame), {1, tile.columns, 0, 1, done}, rounded);
      store(rounded, tile, frame.at<void>(operand));
      done += tile.columns;
    }
  }

  size_t inputs_;
  LoopNest nest_;
  Dims index_;
  int64_t rows_, columns_, register_count_, register_bytes_;
  std::vector<Port> ports_;
  std::vector<Operation> operations_;
};

const bool registered = register_kernel<Loop>("loop", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
