"""Run a test on real processes, which stay up for the next test unless this one fails."""

import atexit
import faulthandler
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

_SECONDS = 240
_pools = {}


def on_ranks(count=2, backend="gloo"):
    """With "nccl", each rank has the GPU of its number."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            if (count, backend) not in _pools:
                _pools[count, backend] = Pool(count, backend)
            outcomes = _pools[count, backend].run(test.__module__, test.__name__, arguments)
            if failures := [text for kind, text in outcomes if kind == "failed"]:
                _pools.pop((count, backend)).close()
                pytest.fail("\n".join(failures), pytrace=False)
            if outcomes[0][0] == "skipped":
                pytest.skip(outcomes[0][1])

        return run

    return decorate


class Pool:
    def __init__(self, count, backend):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self.pipes, ends = zip(*(context.Pipe() for _ in range(count)), strict=True)
        self.processes = [
            context.Process(target=_serve, args=(end, rank, count, backend, self.folder.name), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()
        atexit.register(self.close)

    def run(self, *job):
        """Each rank's outcome. A rank that has exited counts as "died"."""
        for pipe in self.pipes:
            pipe.send(job)
        outcomes, waiting = {}, list(self.pipes)
        while waiting and (ready := multiprocessing.connection.wait(waiting, _SECONDS)):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    outcomes[pipe] = pipe.recv()
                except EOFError:
                    outcomes[pipe] = "failed", "died"
                if outcomes[pipe][0] == "failed" and outcomes[pipe][1] != "died":
                    return [outcomes[pipe]]
        return [outcomes.get(pipe, ("failed", "timed out")) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


def _serve(pipe, rank, count, backend, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if backend == "nccl":
        torch.cuda.set_device(rank)
    faulthandler.enable()
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), count, rank)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            test = getattr(importlib.import_module(module), name)
            getattr(test, "__wrapped__", test)(**arguments)
            pipe.send(("passed", ""))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(("failed", f"On rank {rank}:\n{traceback.format_exc()}"))
