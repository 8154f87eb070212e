"""Compile the launches that the operations make, for a GPU that need not be there.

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

from tiltlm_kernels import BiasRows, sample, sample_pair, sampling
from tiltlm_kernels.attention import PAGE
from tiltlm_kernels.attention import in_triton as triton_attention
from tiltlm_kernels.pplm import Descent, StepSettings
from tiltlm_kernels.pplm import in_triton as triton_update
from tiltlm_kernels.sampling import in_triton as triton_backend

KERNELS = {
    triton_backend: ["scan_kernel", "finish_kernel"],
    triton_attention: ["attention_kernel"],
    triton_update: ["norm_kernel", "step_kernel"],
}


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


def draws(vocab, dtype):
    for rows, slots, top_k in [(1, 0, 50), (3, 1, 0), (16, 8, 1)]:
        logits, filled = torch.zeros(rows, vocab, dtype=dtype), torch.zeros(rows, slots)
        used = torch.zeros(rows, -(-vocab // 32), dtype=torch.int32)
        common = {"bias": BiasRows(torch.zeros(2, vocab), filled, filled, filled, used), "top_k": top_k}
        sample(logits, torch.zeros(rows), **common)
        pair = {"gm_scale": 0.9, "valence": torch.zeros(vocab), "direction": 1, "min_change": 0.01}
        sample_pair(logits, logits, torch.zeros(rows, 2), **pair, **common)


def cache_work(heads, kv_heads, head_dim, dtype):
    for rows, columns, window in [(1, 1, None), (3, 7, 5), (16, 32, 16)]:
        keys, table = torch.zeros(1, kv_heads, head_dim, PAGE, dtype=dtype), torch.zeros(rows, columns).long()
        newest = torch.zeros(rows, heads + 2 * kv_heads, head_dim, dtype=dtype).split([heads, kv_heads, kv_heads], 1)
        triton_attention.Attention(table, table[:, 0], keys, heads)(*newest, keys, keys, 0.1, window)
        queries = heads // kv_heads
        shapes = (columns, head_dim), (queries, columns), (queries, head_dim)
        part = Descent(*(torch.zeros(rows, kv_heads, *shape) for shape in shapes))
        settings = StepSettings(torch.zeros(rows, columns), *(torch.zeros(rows) for _ in range(3)))
        triton_update.update_cache_(part, part, torch.zeros(rows, 3)[:, 1], settings)


def main():
    compiled = {}
    triton.runtime.driver.set_active(AbsentGpu())
    sampling.load_backend = lambda backend, device: triton_backend  # admits CPU tensors, which are never read
    for module, names in KERNELS.items():
        for name in names:
            setattr(module, name, CompileOnly(getattr(module, name), compiled))

    # Each model is called with several requests. None of what differs between them may cause another compilation.
    for vocab, heads, dtype in [(50_257, (12, 12, 64), torch.float32), (262_144, (32, 8, 128), torch.bfloat16)]:
        draws(vocab, dtype)
        cache_work(*heads, dtype)
        for kernel in compiled.values():
            print(json.dumps({"vocab": vocab, **describe(kernel)}))
        compiled.clear()


if __name__ == "__main__":
    main()
