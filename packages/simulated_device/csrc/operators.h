// Runs every operator by the CPU's kernel, on CPU tensors that view the device's bytes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/histc.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include "memory.h"
#include "random.h"

namespace sim {

using at::Tensor;
using c10::IValue;
using c10::Storage;
using torch::jit::Stack;

inline Tensor with_layout_of(const Tensor& like, Storage storage) {
  // In inference mode, a view of an ordinary tensor is an ordinary one too.
  c10::InferenceMode mode(like.is_inference());
  auto key = storage.device_type() == kType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The view does not own the bytes.
inline Storage host_view(const Storage& storage) {
  c10::DataPtr bytes(storage.mutable_data(), c10::Device(c10::kCPU));
  return Storage({}, storage.nbytes(), std::move(bytes), c10::GetDefaultCPUAllocator(), true);
}

inline Tensor host_view(const Tensor& tensor) { return with_layout_of(tensor, host_view(tensor.storage())); }

inline void use(const Tensor& tensor, Work kernel, bool writes) {
  Lock lock(mutex);
  if (Block* block = block_of(tensor.storage().data_ptr())) use(block->uses, kernel, writes);
}

inline Work launch_on(c10::Device device) {
  Lock lock(mutex);
  return launch(current_stream(index_of(device)));
}

inline void host_waits_for(Work work) {
  Lock lock(mutex);
  host_waits_for(clocks[work.stream]);
}

// Changes the tensors in an argument or a result, which may be a list.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

inline bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Multiplies as a GPU does: 16-bit operands are summed in fp32, and the result may stay in fp32.
inline void multiply_in_fp32(const c10::OperatorHandle& op, Stack* stack) {
  Unobserved unobserved;
  Stack widened;
  Tensor out;
  c10::ScalarType out_dtype;
  std::set<c10::ScalarType> dtypes;
  const auto& arguments = op.schema().arguments();
  Stack given = torch::jit::pop(*stack, arguments.size());
  bool has_out_dtype = op.schema().overload_name().starts_with("dtype");
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].name() == "out") {
      out = given[i].toTensor();
    } else if (arguments[i].name() == "out_dtype") {
      out_dtype = given[i].toScalarType();
    } else if (given[i].isTensor()) {
      bool may_be_wide = has_out_dtype && i == 0 && given[2].isTensor();  // It is the addend.
      if (!may_be_wide) dtypes.insert(given[i].toTensor().scalar_type());
      widened.push_back(given[i].toTensor().to(c10::kFloat));
    } else {
      widened.push_back(given[i]);
    }
  }
  if (!has_out_dtype) dtypes.insert(out.scalar_type());
  TORCH_CHECK(dtypes.size() == 1, "The tensors of ", op.schema().name(), " must have the same dtype.");
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(op.schema().name().c_str(), "")
      .redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &widened);
  Tensor product = widened[0].toTensor();
  stack->push_back(out.defined() ? out.resize_as_(product).copy_(product) : product.to(out_dtype));
}

// CUDA's histogram takes integers, which mixtures rely on to count each expert's tokens. The CPU's does not.
inline Tensor histc(const Tensor& values, int64_t bins, const c10::Scalar& min, const c10::Scalar& max) {
  Tensor counts = at::empty({bins}, values.options());
  Work kernel = launch_on(values.device());
  use(values, kernel, false);
  use(counts, kernel, true);
  Unobserved unobserved;
  host_view(counts).copy_(at::histc(host_view(values).to(c10::kDouble), bins, min, max));
  return counts;
}

// One call of an operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack* stack) : op_(op), schema_(op.schema()), stack_(stack) {}

  void run() {
    const auto& arguments = schema_.arguments();
    IValue* values = stack_->data() + stack_->size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); ++i) values[i] = to_host(arguments[i], values[i]);
    c10::DeviceGuard guard(device_.value_or(c10::Device(kType, current_device)));
    if (launches_a_kernel()) kernel_ = launch_on(guard.current_device());
    for (const Operand& operand : operands_)
      if (kernel_) use(operand.on_device, *kernel_, operand.is_written);
    if (reads_on_the_host()) {
      ++counters.reads;
      host_waits_for(*kernel_);
    }

    run_the_kernel();

    for (const Operand& operand : operands_)
      if (operand.is_written) follow_the_layout(operand);
    for (auto result = stack_->end() - schema_.returns().size(); result != stack_->end(); ++result)
      *result = map_tensors(*result, [&](const Tensor& tensor) { return to_device(tensor); });
  }

 private:
  struct Operand {
    Tensor on_device;
    Tensor on_host;
    bool is_written;
  };

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Stack* stack_;
  std::optional<c10::Device> device_;
  std::optional<Work> kernel_;
  std::optional<at::Generator> generator_;
  std::vector<Operand> operands_;
  // Operands that share a storage on the device must share one on the host.
  std::vector<std::pair<Storage, Storage>> storages_;
  bool has_a_mask_ = false;

  bool launches_a_kernel() const {
    const auto& results = schema_.returns();
    bool is_view = results.size() == 1 && results[0].alias_info() && !results[0].alias_info()->isWrite();
    return !is_view && !is_one_of(schema_.name(), {"aten::set_", "aten::is_set_to"});
  }

  bool reads_on_the_host() const {
    // Indexing has turned its masks into indices by now, which was a read of its own.
    if (schema_.name() == "aten::index") return false;
    return has_a_mask_ || op_.hasTag(at::Tag::data_dependent_output) ||
           op_.hasTag(at::Tag::dynamic_output_shape);
  }

  void run_the_kernel() {
    std::optional<DrawingFrom> drawing;
    if (op_.hasTag(at::Tag::nondeterministic_seeded))
      drawing.emplace(generator_.value_or(default_generators[current_device]));
    bool is_product = is_one_of(schema_.name(), {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"});
    if (is_product && operands_[1].on_host.itemsize() == 2) return multiply_in_fp32(op_, stack_);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack_);
  }

  IValue to_host(const c10::Argument& argument, const IValue& value) {
    if (value.isStorage()) return to_host(value.toStorage());
    if (value.isGenerator()) {
      generator_ = value.toGenerator();
      return {};
    }
    if (value.isDevice()) {
      device_ = value.toDevice();
      return c10::Device(c10::kCPU);
    }
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && value.isList();
    return map_tensors(value, [&](const Tensor& tensor) {
      // As on CUDA, indices and single numbers may stay on the CPU.
      if (tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !is_written))) return tensor;
      TORCH_CHECK(tensor.is_privateuseone() && tensor.device() == device_.value_or(tensor.device()),
                  "Expected all tensors to be on the same device, but `", argument.name(), "` of ",
                  schema_.name(), " is on ", tensor.device(), ".");
      device_ = tensor.device();
      has_a_mask_ |= is_index && tensor.scalar_type() == c10::kBool;
      operands_.push_back({tensor, with_layout_of(tensor, to_host(tensor.storage())), is_written});
      return operands_.back().on_host;
    });
  }

  Storage to_host(const Storage& storage) {
    for (const auto& [on_device, on_host] : storages_)
      if (on_device.is_alias_of(storage)) return on_host;
    return storages_.emplace_back(storage, host_view(storage)).second;
  }

  // What the kernel has allocated or enlarged moves into the device's memory.
  Storage to_device(const Storage& on_host) {
    auto known = std::find_if(storages_.begin(), storages_.end(),
                              [&](const auto& pair) { return pair.second.is_alias_of(on_host); });
    Storage on_device = known != storages_.end()
                            ? known->first
                            : storages_.emplace_back(Storage({}, 0, &allocator, true), on_host).first;
    if (on_device.nbytes() != on_host.nbytes()) {
      on_device.set_data_ptr_noswap(allocator.allocate(on_host.nbytes()));
      on_device.set_nbytes(on_host.nbytes());
      std::memcpy(on_device.mutable_data(), on_host.data(), on_host.nbytes());
    }
    return on_device;
  }

  Tensor to_device(const Tensor& result) {
    for (const Operand& operand : operands_)
      if (operand.on_host.is_same(result)) return operand.on_device;
    return with_layout_of(result, to_device(result.storage()));
  }

  // An operator that writes to a tensor may also resize it, or give it another storage.
  void follow_the_layout(const Operand& operand) {
    const auto& [ours, theirs, _] = operand;
    Storage storage = to_device(theirs.storage());
    if (!storage.is_alias_of(ours.storage())) ours.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    if (ours.sizes() != theirs.sizes() || ours.strides() != theirs.strides() ||
        ours.storage_offset() != theirs.storage_offset())
      ours.unsafeGetTensorImpl()->set_sizes_and_strides(theirs.sizes(), theirs.strides(),
                                                        theirs.storage_offset());
  }
};

inline void run_on_the_host(const c10::OperatorHandle& op, Stack* stack) { Call(op, stack).run(); }

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  Lock lock(mutex);
  if (source.is_privateuseone() && target.is_privateuseone()) {
    // Between two devices, torch makes each one's stream wait for the other's.
    Clock& other = clocks[current_stream(target.device().index())];
    clocks[current_stream(source.device().index())].merge(other);
    Work work = launch_on(source.device());
    other.merge(clocks[work.stream]);
    use(source, work, false);
    use(target, work, true);
    copy_now(host_view(target), host_view(source));
    return target;
  }
  bool to_host = target.is_cpu();
  const Tensor& on_device = to_host ? source : target;
  const Tensor& on_host = to_host ? target : source;
  counters.reads += to_host;
  auto pinned = PinnedAllocator::buffer_with(on_host.storage().data());
  if (non_blocking && pinned) {
    launch_copy(current_stream(on_device.device().index()), block_of(on_device.storage().data_ptr())->uses,
                to_host, host_view(target), host_view(source), pinned);
    return target;
  }
  Work work = launch_on(on_device.device());
  use(on_device, work, !to_host);
  // CUDA stages pageable memory on its way to the device, and so need not wait.
  if (to_host || !non_blocking) host_waits_for(work);
  copy_now(host_view(target), host_view(source));
  return target;
}

// Returns a CPU tensor on the device's bytes, for a collective to read and write.
inline Tensor expose(const Tensor& tensor) {
  use(tensor, launch_on(tensor.device()), true);
  return host_view(tensor);
}

inline Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<c10::Device> device, std::optional<bool>,
                    std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                            std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

// As with CUDA, `parameter.data = parameter.to(device)` is allowed, so a model keeps its parameters as it
// moves.
inline bool may_take_the_data(const Tensor& tensor, const Tensor& other) {
  auto is_dense = [](const Tensor& t) {
    return t.layout() == c10::kStrided && (t.is_cpu() || t.is_privateuseone());
  };
  return is_dense(tensor) && is_dense(other);
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  allocator.recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace sim
