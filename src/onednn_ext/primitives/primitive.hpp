// What all oneDNN wrappers share: the engine, attributes, and calling a primitive on raw pointers.
#pragma once

#include <dnnl.hpp>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "runtime/kernel.hpp"

namespace trainrt {

const dnnl::engine& engine();

// Strict float32 arithmetic, and a scratchpad that the caller supplies.
dnnl::primitive_attr default_attributes();

dnnl::memory::desc strided_desc(const Dims& shape, const Dims& strides);
dnnl::memory::desc dense_desc(const Dims& shape);

// A primitive and the layout of its arguments. Threads may share one.
class Primitive {
 public:
  // `arguments` are DNNL_ARG_* values, in the order that Call takes their pointers.
  Primitive(const dnnl::primitive_desc_base& descriptor, std::vector<int> arguments);

  int64_t scratch_bytes() const { return scratch_bytes_; }
  const std::string& implementation() const { return implementation_; }

 private:
  friend class Call;
  dnnl::primitive primitive_;
  std::vector<std::pair<int, dnnl::memory::desc>> arguments_;  // the scratchpad comes last
  int64_t scratch_bytes_;
  std::string implementation_;
};

// One thread's handle for running a primitive.
class Call {
 public:
  Call() = default;
  explicit Call(std::shared_ptr<const Primitive> primitive) : primitive_(std::move(primitive)) {}
  Call(const dnnl::primitive_desc_base& descriptor, std::vector<int> arguments)
      : Call(std::make_shared<Primitive>(descriptor, std::move(arguments))) {}

  void operator()(std::initializer_list<const void*> pointers, void* scratch);

  explicit operator bool() const { return primitive_ != nullptr; }
  int64_t scratch_bytes() const { return primitive_ ? primitive_->scratch_bytes() : 0; }
  std::string implementation() const {
    return primitive_ ? primitive_->implementation() : "nothing to compute";
  }

 private:
  void create_arguments();
  void execute(std::initializer_list<const void*> pointers, void* scratch);

  std::shared_ptr<const Primitive> primitive_;
  std::vector<dnnl::memory> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

// Copies between two layouts of the same tensor: call({from, to}, scratch).
Call make_reorder(const dnnl::memory::desc& from, const dnnl::memory::desc& to);

}  // namespace trainrt
