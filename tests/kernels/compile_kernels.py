"""Warms an engine up on the meta device and gives it traffic, compiling each Triton launch for an absent GPU.

Usage: python compile_kernels.py CAPABILITY MODEL. Prints one JSON object.
In place of a model, OPERATION,DTYPE,... compiles one operation alone, with the arguments of its function in OPERATIONS.
A plus sign joins several of those.
"""

import functools
import json
import random
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

import meta_gpu
from tiltlm import PPLM, Ban, Guidance, Head, LogitBias, Lookahead, Request, Steer, StepControl, Valence, Vector
from tiltlm.warmup import warm_up
from tiltlm_kernels.attention import AttentionMetadata, AttentionParams, CacheUpdate, LayerCache, in_triton
from tiltlm_kernels.attention.in_triton import PagedAttention
from tiltlm_kernels.backends import GpuLimits
from tiltlm_kernels.gated_delta import GatedDeltaParams, RecurrentCache, RecurrentMetadata, state_size
from tiltlm_kernels.gated_delta.in_triton import gated_delta

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # the limit for one program
QWEN = {"model_type": "qwen3", "vocab_size": 151_936, "num_attention_heads": 28, "num_key_value_heads": 4}
GEMMA = {"hidden_size": 2304, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
# Two layers of each of these have both of its kinds of mixer. They keep Llama's vocabulary, as GPT-2 does below.
QWEN35 = {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
QWEN35 |= {"layer_types": ["linear_attention", "full_attention"]}  # its config's defaults are those of 35B-A3B
GPT_OSS = {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64}
GPT_OSS |= {"max_position_embeddings": 131_072}
GEMMA4 = {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"]}  # heads of 256 and 512
GEMMA4_MOE = GEMMA4 | {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
GEMMA4_MOE |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
GEMMA4_SMALL = GEMMA4 | {"hidden_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 1}
MODELS = {  # the tests run the first five
    "llama-8b": ("llama-8b", torch.bfloat16, {"weights": "int4"}),  # whose output head has 8 bits
    "gpt2": ("gpt2", torch.float32, {"vocab_size": 128_256}),  # so that Triton reuses Llama's sampling kernels
    "qwen3.5-moe": ("llama-8b", torch.bfloat16, QWEN35 | {"weights": "int8"}),
    "gemma4-moe": ("llama-8b", torch.bfloat16, GEMMA4_MOE),
    "gpt-oss": ("llama-8b", torch.bfloat16, GPT_OSS | {"weights": "int4"}),
    "gemma4-small": ("llama-8b", torch.bfloat16, GEMMA4_SMALL),
    "gpt2-int8": ("gpt2", torch.float16, {"weights": "int8"}),
    "gpt2-bfloat16": ("gpt2", torch.bfloat16, {}),
    "llama-float32": ("llama-8b", torch.float32, {"vocab_size": 262_144}),
    "qwen3": ("llama-8b", torch.float16, QWEN | {"hidden_size": 3584, "head_dim": 128}),
    "gemma2": ("llama-8b", torch.bfloat16, GEMMA | {"model_type": "gemma2"}),
    "olmo2": ("llama-8b", torch.bfloat16, {"model_type": "olmo2", "num_key_value_heads": 32}),
    "gpt-neox": ("llama-8b", torch.float16, {"model_type": "gpt_neox", "hidden_size": 2560}),
    "smollm2": ("smollm2-135m", torch.bfloat16, {}),
}


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Halved(StepControl):
    def adjust(self, logits, rows):
        return logits / 2


def describe(kernel):
    """Returns a compiled kernel's registers, stack, shared memory, vectorised loads and use of tensor cores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    wide_loads = len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*0x10,", ptx))
    usage = {"registers": registers, "stack": stack, "shared": kernel.metadata.shared}
    instructions = {"wide_loads": wide_loads, "tensor_cores": "mma" in ptx, "wgmma": "wgmma.mma_async" in ptx}
    return {"name": kernel.name, **usage, **instructions}


def traffic(model):
    """Yields 128 requests of mixed lengths, settings and controls."""
    width = model.embed_tokens.shape[1]
    rng, heads = random.Random(0), [Head(torch.ones(n, width), torch.zeros(n), "abc"[:n]) for n in (2, 3)]
    valences = [Valence(target, lexicon=meta_gpu.lexicon()) for target in ("positive", "negative")]
    dynamic = {"threshold": "dynamic", "target": "negative", "lexicon": meta_gpu.lexicon(1)}
    steers = [Steer(Vector({1: torch.ones(width)}), mode=mode) for mode in ("add", "ablate")]
    for number in range(128):
        head_args = {"head": rng.choice(heads), "label": 1}
        biases = rng.sample([*valences, LogitBias({number: 1}), LogitBias({7: 2}, once=True)], rng.randrange(4))
        biases += rng.sample(steers, rng.choice([0, 0, 0, 1, 2])) if 32 < number < 96 else []
        plain = [{"top_p": 0.9, "top_k": 0}, {"top_k": 100}, {"temperature": 0}, {"frequency_penalty": 0.5}, {"n": 3}]
        others = [
            {"logprobs": 2},
            {"min_tokens": 2},
            {"controls": [Ban("a b"), *biases], "min_p": 0.1, "prompt_logprobs": 1},
            {"num_beams": 2, "n": 1},
            {"controls": [Halved(), *biases]},
            {"controls": [Guidance(rng.choice(["", "a b c " * 20])), *biases]},
            {"controls": [Lookahead(**head_args, candidates=rng.choice([3, 10, 64])), *biases]},
        ]
        pplm = [
            {"controls": [PPLM(token_ids=list(range(1, rng.choice([3, 40]))), iterations=1), *biases]},
            {"controls": [PPLM(**head_args, iterations=2, horizon=rng.choice([1, 3]))], "repetition_penalty": 1.2},
            {"controls": [PPLM(**head_args, iterations=1, **dynamic)], "trace": True},
        ]
        others += [] if model.no_cache_gradient else pplm
        fields = {"controls": biases} | rng.choice(plain if number >= 64 else plain + others)
        prompt = [rng.randrange(1, 999) for _ in range(rng.choice([1, 2, 15, 16, 17, rng.randrange(1, 900)]))]
        yield Request(prompt, max_tokens=rng.randrange(2, 24), ignore_eos=True, **fields)


def run_attention(dtype, dim, group, use, extra=""):
    """Launches paged attention on meta tensors, as `use` names. `extra` may be softcap or sinks."""
    dtype, dim, group = getattr(torch, dtype), int(dim), int(group)
    empty = functools.partial(torch.empty, device="meta")
    cache_dtype, size = (torch.float32, 4 * dtype.itemsize) if use == "pplm" else (dtype, 16)
    cache = LayerCache(empty(8, 2, dim, size, dtype=cache_dtype), empty(8, 2, size, dim, dtype=cache_dtype))
    params = AttentionParams(1, None, 50.0 * (extra == "softcap"), empty(2 * group) if extra == "sinks" else None)
    inputs = *empty(64, (group + 2) * 2, dim, dtype=dtype).split([2 * group, 2, 2], 1), cache, params
    tables, rows, tiles = (empty(shape, dtype=torch.int64) for shape in [(4, 8), (64,), (4, 2)])
    layout = {"pplm": (64, None, 1), "prefill": (0, tiles), "candidates": (0, tiles, 1), "decode": (64,)}[use]
    attention = PagedAttention(AttentionMetadata(tables, rows, rows, None, *layout))
    if use == "pplm":
        out, backward = attention.vjp(*inputs, CacheUpdate(empty(64, 6), empty(9)))
        backward(out)
    else:
        attention.forward(*inputs, None)


def run_gated_delta(dtype, heads):
    """Launches the gated delta rule at Qwen3.5's sizes, with that many value heads, for decode and prefill."""
    heads, empty = int(heads), functools.partial(torch.empty, device="meta")
    channels, table = (32 + heads) * 128, empty(64, 4, dtype=torch.int64)
    params = GatedDeltaParams(empty(4, channels), empty(heads), empty(heads), empty(128), 1e-6, 16, heads, 128, 128)
    cache = RecurrentCache(empty(99, state_size(params)), empty(4, heads, dtype=torch.int64))
    x = empty(64, channels + 130 * heads, dtype=getattr(torch, dtype))
    gated_delta(x, params, cache, RecurrentMetadata(table, table, 2, [table]))


OPERATIONS = {"attention": run_attention, "gated_delta": run_gated_delta}


def main():
    compiled, too_large, limit = {}, set(), SHARED_MEMORY[int(sys.argv[1])]
    triton.runtime.driver.set_active(AbsentGpu())
    in_triton.gpu_limits = lambda device: GpuLimits(int(sys.argv[1]), limit)

    def compile_only(kernel, grid, *arguments, **options):
        binary = kernel.warmup(*arguments, grid=grid, **options)
        if binary.metadata.shared > limit:  # as Triton does when it loads a kernel
            too_large.add(binary.hash)
            raise OutOfResources(binary.metadata.shared, limit, "shared memory")
        compiled[binary.hash] = binary

    if sys.argv[2] not in MODELS:
        with meta_gpu.MetaGpu(compile_only).intercept():
            for operation, *arguments in (case.split(",") for case in sys.argv[2].split("+")):
                OPERATIONS[operation](*arguments)
        return print(json.dumps({"kernels": list(map(describe, compiled.values())), "too_large": len(too_large)}))
    shape, dtype, changes = MODELS[sys.argv[2]]
    with meta_gpu.MetaGpu(compile_only).make_core(shape, dtype, max_batch=48, num_hidden_layers=2, **changes) as core:
        events = core.runner.graphs.events
        warm_up(core)
        num_warm = len(compiled), len(events)
        meta_gpu.submit(core, traffic(core.runner.model))
        while core.has_work:
            meta_gpu.step(core)
    kernels, graphs = [describe(kernel) for kernel in compiled.values()], [vars(event) for event in events]
    report = {"kernels": kernels[: num_warm[0]], "later_kernels": kernels[num_warm[0] :], "too_large": len(too_large)}
    print(
        json.dumps(
            report | {"graphs": graphs[: num_warm[1]], "later_graphs": graphs[num_warm[1] :], "ended": len(core.outbox)}
        )
    )


if __name__ == "__main__":
    main()
