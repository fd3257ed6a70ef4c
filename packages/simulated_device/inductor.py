"""Let inductor compile for the device: its C++ kernels run on the device's bytes, in the stream's order."""

from typing import Any

from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
from torch._inductor import config
from torch._inductor.codegen.common import register_device_op_overrides
from torch._inductor.codegen.cpp import CppScheduling as Scheduling
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu as CppWrapperCodegen
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen as _Wrapper
from torch._inductor.codegen.wrapper_fxir import WrapperFxCodegen
from torch._inductor.scheduler import BaseSchedulerNode

__all__ = ["CppWrapperCodegen", "PythonWrapperCodegen", "Scheduling", "WrapperFxCodegen"]


class PythonWrapperCodegen(_Wrapper):
    @staticmethod
    def create(is_subgraph: bool, *arguments: Any, **options: Any) -> _Wrapper:
        return _Wrapper.create(is_subgraph, *arguments, **options) if is_subgraph else PythonWrapperCodegen()

    def _generate_kernel_call_helper(
        self, kernel_name: str, call_args: list[Any], *, arg_types: list[str], **_: Any
    ) -> None:
        for argument, kind in zip(call_args, arg_types, strict=True):
            if kind.endswith("*"):
                writes = not kind.startswith("const")
                self.writeline(f"torch.sim.before_a_kernel({argument}, writes={writes})")
        self.writeline(self.wrap_kernel_call(kernel_name, call_args))


class _DeviceOperations(CpuDeviceOpOverrides):
    def device_guard(self, device_idx: int) -> str:
        return f"torch.sim.device({device_idx})"


register_device_op_overrides("sim", _DeviceOperations())
register_interface_for_device("sim", CpuInterface)
# The scheduler would otherwise reorder loops in a way that only Triton's kernels can take.
BaseSchedulerNode.is_cpu = lambda node: getattr(node.get_device(), "type", None) in ("cpu", "sim")
# inductor takes an unknown device's kind of kernels from this setting.
config.cuda_backend = "cpp"
