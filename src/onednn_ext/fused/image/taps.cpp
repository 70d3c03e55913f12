#include "fused/image/taps.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <tuple>

namespace trainrt {
namespace {

// Appends one output's taps.
using Rule = std::function<void(int64_t output, std::vector<Tap>& taps)>;

// Lists each input once, ordered by its remainder modulo the dilation, so that every window is a
// contiguous range.
TapTable build_window_table(const Spec& spec, const std::string& name, size_t axis, int64_t inputs,
                            int64_t outputs) {
  const auto get = [&](const char* attribute) { return spec.get<Dims>(attribute).at(axis); };
  const int64_t kernel = get("kernel"), stride = get("stride"), padding = get("padding"),
                dilation = get("dilation");
  TapTable table{inputs, {}, std::vector<Range>(outputs), std::vector<float>(outputs, 1)};
  table.taps.reserve(inputs);
  Dims remainder_starts;
  for (int64_t remainder = 0; remainder < std::min(dilation, inputs); ++remainder) {
    remainder_starts.push_back(std::ssize(table.taps));
    for (int64_t i = remainder; i < inputs; i += dilation) table.taps.push_back({i, 1});
  }
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t start = output * stride - padding;
    const int64_t first = start < 0 ? ceil_div(-start, dilation) : 0;
    const int64_t count = std::min(kernel, ceil_div(inputs - start, dilation)) - first;
    if (count <= 0) continue;
    const int64_t input = start + first * dilation;
    const int64_t begin = remainder_starts.at(input % dilation) + input / dilation;
    table.ranges[output] = {begin, begin + count};
    if (name == "window") table.scales[output] /= count;
    if (name == "padded_window") table.scales[output] /= std::min(kernel, inputs + padding - start);
  }
  return table;
}

// With the windows sorted by their ranges, those that contain an input are contiguous too.
TapTable transpose_window_table(const TapTable& table) {
  TapTable result{std::ssize(table.ranges),
                  {},
                  std::vector<Range>(table.inputs),
                  std::vector<float>(table.inputs, 1)};
  result.taps.reserve(result.inputs);
  for (int64_t output = 0; output < result.inputs; ++output) {
    if (table.ranges[output].size() > 0) result.taps.push_back({output, table.scales[output]});
  }
  std::ranges::stable_sort(result.taps, {}, [&](Tap tap) { return table.ranges[tap.index].begin; });
  const auto get_window = [&](int64_t i) { return table.ranges[result.taps[i].index]; };
  Range readers;
  for (int64_t i = 0; i < std::ssize(table.taps); ++i) {
    while (readers.end < std::ssize(result.taps) && get_window(readers.end).begin <= i)
      ++readers.end;
    while (readers.begin < readers.end && get_window(readers.begin).end <= i) ++readers.begin;
    result.ranges[table.taps[i].index] = readers;
  }
  return result;
}

Rule adaptive_rule(int64_t inputs, int64_t outputs) {
  return [=](int64_t output, std::vector<Tap>& taps) {
    const int64_t first = output * inputs / outputs, end = ceil_div((output + 1) * inputs, outputs);
    for (int64_t i = first; i < end; ++i) taps.push_back({i, 1.0f / (end - first)});
  };
}

Rule padding_rule(const Spec& spec, const std::string& name, size_t axis, int64_t inputs) {
  const int64_t before = spec.get<Dims>("padding").at(axis), last = inputs - 1;
  return [=](int64_t output, std::vector<Tap>& taps) {
    const int64_t i = output - before;
    taps.push_back({name == "reflect"    ? last - std::abs(last - std::abs(i))
                    : name == "circular" ? (i + inputs) % inputs
                                         : std::clamp<int64_t>(i, 0, last),
                    1});
  };
}

Rule interpolation_rule(const Spec& spec, const std::string& name, size_t axis, int64_t inputs,
                        int64_t outputs) {
  const double given = spec.get<double>(axis ? "step_1" : "step_0");
  const double step = given ? given : static_cast<double>(inputs) / outputs;
  const int64_t last = inputs - 1;
  if (name.starts_with("nearest")) {
    // In float32, so that a position halfway between two inputs goes where it does in PyTorch.
    const float offset = name == "nearest" ? 0 : 0.5f, rounded_step = static_cast<float>(step);
    return [=](int64_t output, std::vector<Tap>& taps) {
      taps.push_back({std::min(static_cast<int64_t>((output + offset) * rounded_step), last), 1});
    };
  }
  return [=](int64_t output, std::vector<Tap>& taps) {
    const double position = inputs == outputs ? output
                            : name == "linear"
                                ? std::clamp<double>((output + 0.5) * step - 0.5, 0, last)
                                : output * last / std::max(outputs - 1.0, 1.0);
    const auto below = static_cast<int64_t>(position);
    const double fraction = position - below;
    taps.push_back({below, static_cast<float>(1 - fraction)});
    if (fraction > 0) taps.push_back({below + 1, static_cast<float>(fraction)});
  };
}

Rule find_rule(const Spec& spec, size_t axis, int64_t inputs, int64_t outputs) {
  const auto& name = spec.get<std::string>("rule");
  if (name == "adaptive") return adaptive_rule(inputs, outputs);
  if (name.starts_with("nearest") || name.starts_with("linear")) {
    return interpolation_rule(spec, name, axis, inputs, outputs);
  }
  return padding_rule(spec, name, axis, inputs);
}

TapTable build_rule_table(const Rule& rule, int64_t inputs, int64_t outputs) {
  TapTable table{inputs, {}, std::vector<Range>(outputs), std::vector<float>(outputs, 1)};
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t begin = std::ssize(table.taps);
    rule(output, table.taps);
    table.ranges[output] = {begin, std::ssize(table.taps)};
  }
  const auto is_inside = [&](Tap tap) { return tap.index >= 0 && tap.index < inputs; };
  require(std::ranges::all_of(table.taps, is_inside), "a tap lies outside the image");
  return table;
}

// A counting sort of the taps by the input that they read.
TapTable transpose_rule_table(const TapTable& table) {
  TapTable result{std::ssize(table.ranges), std::vector<Tap>(table.taps.size()),
                  std::vector<Range>(table.inputs), std::vector<float>(table.inputs, 1)};
  for (const Tap& tap : table.taps) ++result.ranges[tap.index].end;
  int64_t begin = 0;
  for (Range& range : result.ranges) begin += std::exchange(range, {begin, begin}).end;
  for (int64_t output = 0; output < result.inputs; ++output) {
    for (int64_t i = table.ranges[output].begin; i < table.ranges[output].end; ++i) {
      const auto [input, weight] = table.taps[i];
      result.taps[result.ranges[input].end++] = {output, weight};
    }
  }
  return result;
}

TapTable build_table(const Spec& spec, size_t axis, int64_t inputs, int64_t outputs,
                     Taps::Direction direction) {
  const auto& name = spec.get<std::string>("rule");
  const bool is_window = name.find("window") != name.npos;
  TapTable table = is_window
                       ? build_window_table(spec, name, axis, inputs, outputs)
                       : build_rule_table(find_rule(spec, axis, inputs, outputs), inputs, outputs);
  if (direction == Taps::Direction::kForward) return table;
  return is_window ? transpose_window_table(table) : transpose_rule_table(table);
}

std::shared_ptr<const TapTable> get_or_build_table(const Spec& spec, size_t axis, int64_t inputs,
                                                   int64_t outputs, Taps::Direction direction) {
  using Key = std::tuple<std::string, Dims, double, Taps::Direction>;
  // Never destroyed: other threads may still be creating kernels when the process exits.
  static auto& tables = *new std::map<Key, std::weak_ptr<const TapTable>>;
  static std::mutex mutex;
  Dims sizes{inputs, outputs};
  for (const char* name : {"kernel", "stride", "padding", "dilation"}) {
    const Dims& values = spec.get<Dims>(name);
    sizes.push_back(axis < values.size() ? values[axis] : 0);
  }
  const Key key{spec.get<std::string>("rule"), sizes, spec.get<double>(axis ? "step_1" : "step_0"),
                direction};
  const std::scoped_lock lock(mutex);
  if (auto table = tables[key].lock()) return table;
  std::erase_if(tables, [](const auto& entry) { return entry.second.expired(); });
  auto table =
      std::make_shared<const TapTable>(build_table(spec, axis, inputs, outputs, direction));
  tables[key] = table;
  return table;
}

}  // namespace

Taps::Taps(const Spec& spec, size_t axis, int64_t inputs, int64_t outputs, Direction direction) {
  require(inputs > 0, "an image has no pixels");
  table_ = get_or_build_table(spec, axis, inputs, outputs, direction);
  taps_ = table_->taps.data();
  ranges_ = table_->ranges;
  inputs_ = table_->inputs;
  for (const Range& range : ranges_) {
    for (int64_t i = 0; in_turn_ && i < range.size(); ++i) {
      in_turn_ = taps_[range.begin + i].index == size_ + i;
    }
    size_ += range.size();
  }
}

}  // namespace trainrt
