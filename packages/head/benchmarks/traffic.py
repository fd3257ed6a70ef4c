"""Count the memory, the FLOPs and the bytes moved of the head's GPU path, by running it on meta tensors.

The sweep and the launchers are the real ones. Only the kernels are replaced, by their reads and writes.
"""

import weakref
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leantrain_head import _precision
from leantrain_head._fused import schedules
from leantrain_head._fused.sweep import Operands
from leantrain_head._tiles import engine, race, triton_tiles
from leantrain_head._tiles.settings import Settings
from measure import print_table

MIB = 2**20
SHAPE = 8192, 2304, 256000
aten = torch.ops.aten


class Cost(NamedTuple):
    scratch_bytes: int  # the peak, above the gradients
    gemms: float
    gemm_bytes: int  # each operand once, and the result; twice if it is added to
    other_bytes: int


class Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals, self.live, self.peak, self.storages = Counter(), 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([t for t in tree_leaves(x) if isinstance(t, torch.Tensor)] for x in (args, result))
        for storage in (t.untyped_storage() for t in outputs):
            if not any(output.alias_info for output in func._schema.returns) and storage not in self.storages:
                self.storages.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        if func.overloadpacket in (aten.mm, aten.addmm):
            self.gemm(*inputs[-2:], result, adds=len(inputs) == 3 and (kwargs or {}).get("beta", 1))
        elif func.overloadpacket in (aten.index_select, aten.index):
            self.totals["other"] += 2 * result.nbytes
        elif not func.is_view and "empty" not in func.__name__:
            self.totals["other"] += sum(t.nbytes for t in (*inputs, *outputs))
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def gemm(self, left, right, result, *, adds):
        self.totals["flops"] += 2 * left.numel() * right.shape[1]
        self.totals["gemm"] += left.nbytes + right.nbytes + (2 if adds else 1) * result.nbytes

    def kernels(self, classes):
        """What each kernel moves if no shift rises, and the targets are spread evenly over the classes."""

        def finish(tile, target, smoothing, coefficients, shift, hidden, scaled, *_, **__):
            share = 1 if scaled is None else tile.shape[1] / classes
            return int(2 * share * tile.nbytes) + (0 if scaled is None else 2 * hidden.nbytes)

        def epilogue(hidden, weight, tile, target, earlier, parts, *_, **__):
            self.totals["flops"] += 2 * hidden.numel() * len(weight)
            self.totals["gemm"] += hidden.nbytes + weight.nbytes + tile.nbytes
            return parts[:, :3].nbytes

        return {
            "pass_kernel": lambda tile, *_, OVERWRITES, **__: (1 + OVERWRITES) * tile.nbytes,
            "epilogue_kernel": epilogue,
            "merge_kernel": lambda earlier, parts, *_, **__: 2 * earlier.nbytes + parts[:, :3].nbytes,
            "logits_gradient_kernel": lambda tile, *_, **__: 2 * tile.nbytes,
            "finish_kernel": finish,
        }


class Launcher:
    def __init__(self, meter, moved):
        self.meter, self.moved = meter, moved

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.meter.totals.update(other=self.moved(*args, **kwargs))


def cost_of(tokens, width, classes, chunk_bytes, *, frozen=False, epilogue=False):
    with torch.device("meta"):
        hidden, weight = (torch.empty(rows, width, dtype=torch.bfloat16) for rows in (tokens, classes))
        target, upstream = torch.empty(tokens, dtype=torch.int64), torch.empty(4, tokens)
    meter = Meter()
    patches = [
        *(mock.patch.object(triton_tiles, k, Launcher(meter, v)) for k, v in meter.kernels(classes).items()),
        mock.patch.object(triton_tiles, "_architecture_of", return_value="sm_90"),
        mock.patch("triton.tools.tensor_descriptor.TensorDescriptor.from_tensor", lambda matrix, _: matrix),
        mock.patch.object(race, "_winners", {}),
        mock.patch.object(race, "_epilogue_wins", return_value=epilogue),
        mock.patch.object(engine, "engine_for", lambda device, dtype: engine.unchecked_kernels(dtype)),
        mock.patch.object(schedules, "over_counted", lambda target, _, __, work: work(target)),
        mock.patch.object(
            _precision,
            "mixed_gemm",
            return_value=lambda total, left, right, beta: meter.gemm(left, right, total, adds=beta),
        ),
    ]
    arguments = (
        Operands(hidden, weight, None, target, None),
        Settings(torch.bfloat16, chunk_bytes=chunk_bytes),
        (True, not frozen, False),
    )
    with ExitStack() as stack:
        for context in (*patches, meter):
            stack.enter_context(context)
        gradients = schedules.run_backward(*arguments, schedules.run_forward(*arguments), upstream)
    return Cost(
        meter.peak - sum(gradient.nbytes for gradient in gradients),
        meter.totals["flops"] / (2 * tokens * width * classes),
        meter.totals["gemm"],
        meter.totals["other"],
    )


def main():
    print(f"{' x '.join(f'{size:,}' for size in SHAPE)} in bf16\n")
    rows = [
        ("`chunk_bytes`", "MiB above the gradients", "GEMMs", "GB in GEMMs", "GB beside", "with the epilogue")
    ]
    for frozen, limits in ((False, (4200, 2048, 1024, 256)), (True, (1024, 256))):
        for mib in limits:
            plain, fused = (
                cost_of(*SHAPE, mib * MIB, frozen=frozen, epilogue=each) for each in (False, True)
            )
            moved = plain.gemm_bytes, plain.other_bytes, fused.other_bytes
            scratch = max(plain.scratch_bytes, fused.scratch_bytes) / MIB
            name = f"{mib:,} MiB{', a frozen head' * frozen}"
            rows.append((name, f"{scratch:,.0f}", f"{plain.gemms:.2f}", *(f"{n / 1e9:.1f}" for n in moved)))
    print_table(*rows)


if __name__ == "__main__":
    main()
