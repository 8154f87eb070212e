"""Compile the launches that `sample` and `sample_pair` make, for a GPU that need not be there.

Usage: python compile_kernels.py CAPABILITY. Prints one JSON object a compiled kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from tiltlm_kernels import BiasRows, sample, sample_pair, triton_backend


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompileOnly:
    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            kernel = self.kernel.warmup(*arguments, grid=grid, **options)
            self.compiled[kernel.hash] = kernel

        return launch


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    wide_loads = len(re.findall(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"]))
    return {"name": kernel.name, "registers": registers, "stack": stack, "wide_loads": wide_loads}


def main():
    compiled = {}
    triton.runtime.driver.set_active(AbsentGpu())
    triton_backend.INTERPRETED = True  # admits CPU tensors, which are never read
    triton_backend.scan_kernel = CompileOnly(triton_backend.scan_kernel, compiled)
    triton_backend.finish_kernel = CompileOnly(triton_backend.finish_kernel, compiled)

    for vocab, dtype in [(50_257, torch.float32), (262_144, torch.bfloat16)]:
        # None of what differs between requests may cause another compilation.
        for rows, slots, top_k in [(1, 0, 50), (3, 1, 0), (16, 8, 1)]:
            logits, filled = torch.zeros(rows, vocab, dtype=dtype), torch.zeros(rows, slots)
            used = torch.zeros(rows, -(-vocab // 32), dtype=torch.int32)
            common = {"bias": BiasRows(torch.zeros(2, vocab), filled, filled, filled, used), "top_k": top_k}
            sample(logits, torch.zeros(rows), backend="triton", **common)
            pair = {"gm_scale": 0.9, "valence": torch.zeros(vocab), "direction": 1, "min_change": 0.01}
            sample_pair(logits, logits, torch.zeros(rows, 2), backend="triton", **pair, **common)
        for kernel in compiled.values():
            print(json.dumps({"vocab": vocab, **describe(kernel)}))
        compiled.clear()


if __name__ == "__main__":
    main()
