"""Run tests in real processes: on ranks, and as programs.

Importing the libraries takes longer than most tests. So a server imports them once, and each process is a
fork of it. The server has run nothing, and has imported none of our packages.
"""

import atexit
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import devices
from suite import GC_THRESHOLD, collect_less_garbage

_LIBRARIES = [
    *("torch._inductor.compile_fx", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
    *("transformers.models.llama.modeling_llama", "peft", "pytest", "hypothesis"),
]
# Some of the libraries start CUDA, which does not survive a fork.
_context = multiprocessing.get_context("spawn" if devices.ON_GPU else "forkserver")
_context.set_forkserver_preload(_LIBRARIES)
_SECONDS = 240
_pools = {}


def on_ranks(count=2, backend="gloo"):
    """The ranks stay up for the next test, unless this one fails. Off gloo, each has its own device."""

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


def on_all_devices(test):
    """One rank for each device of the accelerator, or two on a CPU."""
    if devices.DEVICE.type == "cpu":
        return on_ranks()(test)
    backend = dist.Backend.default_device_backend_map[devices.DEVICE.type]
    return on_ranks(devices.module.device_count(), backend)(test)


class Pool:
    def __init__(self, count, backend="gloo"):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, ends = zip(*(_context.Pipe() for _ in range(count)), strict=True)
        self.processes = [
            _context.Process(target=_serve, args=(end, rank, count, backend, self.folder.name), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self.processes, ends, strict=True):
            process.start()
            end.close()
        atexit.register(self.close)

    def run(self, *job):
        """Each rank's outcome. A rank that has exited counts as "died"."""
        errors = [each for each in warnings.filters if each[0] == "error" and each[1]]  # pytest's, by message
        for pipe in self.pipes:
            pipe.send((*job, errors))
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
    if backend != "gloo":
        devices.module.set_device(rank)
    faulthandler.enable()
    collect_less_garbage()
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), count, rank)
    while True:
        module, name, arguments, errors = pipe.recv()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            test = getattr(importlib.import_module(module), name)
            with warnings.catch_warnings():
                warnings.filters[:0] = errors
                getattr(test, "__wrapped__", test)(**arguments)
            assert not (devices.IS_SIMULATED and torch.sim.counters.races)
            pipe.send(("passed", ""))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(("failed", f"On rank {rank}:\n{traceback.format_exc()}"))


class Program:
    """Runs a script, a folder with a `__main__`, or source text, with more variables in its environment.

    With a `launcher`, which is the options of `python` itself and may be empty, it gets a new interpreter.
    """

    def __init__(self, program, *arguments, launcher=None, **variables):
        self.folder = tempfile.TemporaryDirectory()
        if not isinstance(program, Path):
            source, program = program, Path(self.folder.name, "program.py")
            program.write_text(source)
        self.command = [str(word) for word in (program, *arguments)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        job = self.command, launcher, environment, self.folder.name
        self.process = _context.Process(target=_run_program, args=job)
        self.process.start()

    def finish(self):
        self.process.join(_SECONDS)
        self.process.kill()
        with self.folder as folder:
            streams = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
        return subprocess.CompletedProcess(self.command, self.process.exitcode, *streams)

    def output(self):
        result = self.finish()
        assert result.returncode == 0, result.stderr
        return result.stdout


def _run_program(command, launcher, environment, folder):
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    if launcher is not None:
        os.execve(sys.executable, [sys.executable, *launcher, *command], environment)
    os.environ.update(environment)
    # Freezing would cost a short program more in `limit_memory` than it saves.
    gc.set_threshold(GC_THRESHOLD)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
