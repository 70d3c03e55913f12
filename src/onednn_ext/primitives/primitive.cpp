#include "primitives/primitive.hpp"

#include "runtime/headroom.hpp"

namespace trainrt {
namespace {

// oneDNN counts entries whatever their size, so its default of 1,024 lets memory grow far.
constexpr int kPrimitiveCacheEntries = 256;

dnnl::primitive create_primitive(const dnnl::primitive_desc_base& descriptor) {
  require_headroom();
  return dnnl::primitive(descriptor.get());
}

}  // namespace

const dnnl::engine& engine() {
  // Never destroyed: other threads may still be running kernels when the process exits.
  static const dnnl::engine* const cpu = [] {
    dnnl::set_primitive_cache_capacity(kPrimitiveCacheEntries);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *cpu;
}

dnnl::primitive_attr default_attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

dnnl::memory::desc strided_desc(const Dims& shape, const Dims& strides) {
  return {shape, dnnl::memory::data_type::f32, strides};
}

dnnl::memory::desc dense_desc(const Dims& shape) { return strided_desc(shape, {}); }

Primitive::Primitive(const dnnl::primitive_desc_base& descriptor, std::vector<int> arguments)
    : primitive_(create_primitive(descriptor)),
      scratch_bytes_(static_cast<int64_t>(descriptor.scratchpad_desc().get_size())),
      implementation_(descriptor.impl_info_str()) {
  arguments.push_back(DNNL_ARG_SCRATCHPAD);
  for (const int argument : arguments) {
    arguments_.emplace_back(argument, descriptor.query_md(dnnl::query::exec_arg_md, argument));
  }
}

void Call::create_arguments() {
  require_headroom();  // oneDNN generates its GEMM kernels when they first run
  // The members are assigned last, so that a failed allocation leaves them empty.
  std::vector<dnnl::memory> memories;
  std::vector<dnnl_exec_arg_t> arguments;
  for (const auto& [argument, layout] : primitive_->arguments_) {
    if (layout.is_zero()) continue;
    memories.emplace_back(layout, engine(), nullptr);
    arguments.push_back({argument, memories.back().get()});
  }
  memories_ = std::move(memories);
  arguments_ = std::move(arguments);
}

void Call::operator()(std::initializer_list<const void*> pointers, void* scratch) {
  require_recent_headroom();  // oneDNN allocates in every call
  translate_bad_alloc([&] { execute(pointers, scratch); });
}

void Call::execute(std::initializer_list<const void*> pointers, void* scratch) {
  const auto& layouts = primitive_->arguments_;
  require(pointers.size() + 1 == layouts.size(), "one pointer an argument");
  // Made at the first call: a kernel for ragged batches holds many calls that it never uses.
  if (arguments_.empty()) create_arguments();
  static thread_local const dnnl::stream stream(engine());
  size_t next = 0;
  for (size_t i = 0; i < layouts.size() && next < arguments_.size(); ++i) {
    if (layouts[i].first != arguments_[next].arg) continue;
    const void* pointer = i < pointers.size() ? pointers.begin()[i] : scratch;
    memories_[next++].set_data_handle(const_cast<void*>(pointer));
  }
  // The C++ API would build a hash map of the arguments at every call.
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_->primitive_.get(), stream.get(),
                             static_cast<int>(arguments_.size()), arguments_.data()),
      "could not execute a primitive");
}

Call make_reorder(const dnnl::memory::desc& from, const dnnl::memory::desc& to) {
  return {dnnl::reorder::primitive_desc(engine(), from, engine(), to, default_attributes()),
          {DNNL_ARG_FROM, DNNL_ARG_TO}};
}

}  // namespace trainrt
