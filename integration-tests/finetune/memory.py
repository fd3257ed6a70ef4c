"""The peak memory of a stretch of code, on a GPU or a CPU."""

import threading

import psutil
import torch


class PeakMemory:
    """On a GPU, the allocator's peak. Elsewhere the process's resident memory, sampled every 5 ms."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.mib = device, 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "PeakMemory":
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.device.type == "cuda":
            self.mib = torch.cuda.max_memory_allocated(self.device) >> 20
        else:
            self._done.set()
            self._sampler.join()

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self.mib = max(self.mib, process.memory_info().rss >> 20)
            if self._done.wait(0.005):
                return
