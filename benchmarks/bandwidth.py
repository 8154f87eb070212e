"""The memory bandwidth that torch's threads can reach, which bounds a decode step of one row."""

import ctypes
import itertools
import subprocess
import time
from pathlib import Path

import torch

from tiltlm_kernels.huge_pages import HugePages

BYTES = 3 << 28  # far more than any cache


class Bandwidth:
    def __init__(self, folder):
        """Compiles the loop, and finds its three fastest forms, by streams for each thread and distance of prefetch."""
        source, library = Path(__file__).with_name("bandwidth.c"), folder / "bandwidth.so"
        subprocess.run(
            ["gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
        )
        self._read, self._memory = ctypes.CDLL(library).read_lines, HugePages().allocate(BYTES).fill_(1)
        forms = itertools.product((1, 2, 3, 6), (0, 32, 128))
        self._forms = sorted(forms, key=lambda form: max(self._measure(*form) for _ in range(3)))[-3:]

    def bytes_per_second(self):
        return max(self._measure(*form) for form in self._forms)

    def _measure(self, streams, prefetch_ahead):
        arguments = self._memory.data_ptr(), BYTES // 64, torch.get_num_threads(), streams, prefetch_ahead
        started = time.perf_counter()
        self._read(*map(ctypes.c_int64, arguments))
        return BYTES / (time.perf_counter() - started)
