"""A dry run against real ranks."""

import ctypes
import functools
import gc
import platform
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fsdp_models import FSDP2, MODES, Model, count, wrappers
from leantrain_fsdp import dry_run, shard, trace_report
from processes import Pool

M_MMAP_THRESHOLD = -3


def build(mode, compiled=False, width=768, depth=8):
    model = Model(width, depth)
    wrappers(model)
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager")
    model, ids = shard(model, model.blocks, mode=mode), torch.zeros(128, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(ids).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def compare_with_real_ranks(mode, predicted):
    """By resident memory: the profiler misses what gloo's threads free."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 65536)  # large blocks go back to the system at once
    build(mode, width=16, depth=2)()
    gc.collect()
    before, step = resident("RssAnon"), build(mode)
    step()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    step()
    peak = resident("VmHWM") - resident("RssFile") - before
    # On a busy machine, each of gloo's two threads may still hold a buffer that the step is done with.
    late = 2 * max(each.bytes for each in predicted.collectives)
    assert 0.95 * (peak - late) < predicted.peak_bytes < 1.05 * peak, (predicted.peak_bytes, peak)
    assert predicted.collectives == trace_report(step).collectives


@pytest.mark.repeat(when=lambda mode: mode != "fsdp2")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's counters")
@pytest.mark.parametrize("mode", MODES)
def test_the_peak_and_the_collectives_are_those_of_two_real_ranks(mode):
    pool = Pool(2)  # new processes, which have nothing of an earlier test to free
    arguments = {"mode": mode, "predicted": dry_run(functools.partial(build, mode), 2)}
    outcomes = pool.run(__name__, "compare_with_real_ranks", arguments)
    pool.close()
    assert outcomes == [("passed", "")] * 2


@pytest.mark.repeat
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_thousand_ranks_and_a_model_that_no_machine_holds(mode):
    report = dry_run(functools.partial(build, mode, compiled=True, width=2**18, depth=2), 1024)
    assert (report.graphs, report.compiled_checkpoints, count(report, "reduce_scatter")) == (1, 2, 3)
    block = 4 * 4 * 2**36
    assert 2 * block < report.peak_bytes < 8 * block
    assert str(report).startswith("peak: ")
    assert "backward: 2 x reduce_scatter of 1,0" in str(report)


@pytest.mark.parametrize("mode", [FSDP2])
def test_a_failure_leaves_no_group_behind(mode):
    with pytest.raises(TypeError, match="must return the step"):
        dry_run(lambda: None, 8)
    assert not dist.is_initialized()
