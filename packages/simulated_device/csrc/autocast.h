// Autocast, with the lists of operators that torch has for CUDA.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "operators.h"

namespace sim {

using at::autocast::CastPolicy;

template <CastPolicy policy>
void cast_and_call(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const auto& arguments = op.schema().arguments();
  IValue* values = stack->data() + stack->size() - arguments.size();
  auto dtype = policy == CastPolicy::fp32 ? c10::kFloat : at::autocast::get_autocast_dtype(kType);
  for (size_t i = 0; i < arguments.size() && policy == CastPolicy::promote; ++i) {
    map_tensors(values[i], [&](const Tensor& tensor) {
      dtype = at::autocast::prioritize(dtype, tensor, kType);
      return tensor;
    });
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (policy != CastPolicy::fp32_set_opt_dtype) {
      values[i] = map_tensors(
          values[i], [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
    } else if (arguments[i].name() == "dtype" && values[i].isNone() &&
               at::autocast::is_eligible(values[0].toTensor(), kType)) {
      values[i] = c10::kFloat;
    }
  }
  op.callBoxed(stack);
}

// torch's lists spell an overload as in "softmax, int".
template <CastPolicy policy>
void register_casts(torch::Library& library, std::initializer_list<std::string> names) {
  for (std::string name : names) {
    if (size_t comma = name.find(", "); comma != std::string::npos) name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&cast_and_call<policy>>());
  }
}

#define NAME_OF(...) #__VA_ARGS__,

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  register_casts<CastPolicy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME_OF)});
  register_casts<CastPolicy::fp32>(library, {AT_FORALL_FP32(NAME_OF)});
  register_casts<CastPolicy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME_OF)});
  register_casts<CastPolicy::promote>(library, {AT_FORALL_PROMOTE(NAME_OF)});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace sim
