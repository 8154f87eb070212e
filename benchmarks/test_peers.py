"""Steered decoding and prefill on quantised weights, beside the fastest of the unsteered peers that are given."""

import contextlib
import functools
import statistics
import time

import pytest
import torch

import peer_search
import random_checkpoints
from bandwidth import Bandwidth
from llama_cpp_peer import LlamaCpp
from openvino_peer import OpenVino
from tiltlm import NIWF, Engine
from tiltlm.bench.fixed_batches import Workload
from tiltlm.bench.lower_bounds import record_step_matmuls
from tiltlm.engine import core_of
from tiltlm_engine.models.loader.pretrained import load_model

SMALL, MIXTURE = "smollm2", "qwen3-30b-a3b-4-layers"
SMALL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = [(1, 8), (32, 8), (1, 512)]  # rows, and tokens of context
WORKLOADS = {
    SMALL: [*SHORT, (1, 4096)],
    "llama-1b": [*SHORT, (1, 4096), (1, 16384)],
    "qwen3.5-0.8b": SHORT,
    MIXTURE: SHORT,
}
CASES = [(name, weights, *work) for name in WORKLOADS for weights in ("int8", "int4") for work in WORKLOADS[name]]


@pytest.fixture(scope="session")
def peers(request, tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("drivers"), request.config.getoption("--openvino")
    found = [LlamaCpp.build(build, folder) for build in request.config.getoption("--llama-cpp")]
    if not found:
        pytest.skip("needs --llama-cpp")
    return [*found, OpenVino(environment)] if environment else found


@pytest.fixture(scope="session")
def bandwidth(tmp_path_factory):
    return Bandwidth(tmp_path_factory.mktemp("bandwidth"))


@functools.lru_cache(2)
def engine_of(model, kv_cache_dtype):
    return Engine(model.checkpoint, device="cpu", weights=model.weights, kv_cache_dtype=kv_cache_dtype, speculate=False)


def model_of(name, weights, shapes_folder):
    if name == SMALL:
        random_checkpoints.write_gguf(lambda: load_model(SMALL_CHECKPOINT, torch.float32), shapes_folder / name)
        return peer_search.Model(SMALL_CHECKPOINT, shapes_folder / name, weights, steps=32)
    checkpoint = random_checkpoints.checkpoint(name, shapes_folder)
    random_checkpoints.write_gguf(lambda: load_model(checkpoint, torch.bfloat16), shapes_folder / name)
    return peer_search.Model(str(checkpoint), shapes_folder / name, weights, steps=8)


class Ours:
    """Answers as a `PeerProcess` does. Tokens are streamed, and a decode finds its prompt in the prefix cache."""

    def __init__(self, engine, rows):
        self.engine, self._rows = engine, rows
        self.seconds("prefill", 8)
        self.seconds("decode", 2)

    def seconds(self, phase, tokens):
        if phase == "prefill":
            self._context = tokens
            core_of(self.engine).reset_prefix_cache()
        workload = Workload(self._rows, self._context, 1 if phase == "prefill" else 1 + tokens, [NIWF()], top_k=50)
        requests, chunks = workload.requests(self.engine), []
        started = time.perf_counter()
        for request in requests:
            self.engine.submit(request)
        while len(chunks) < self._rows:
            chunks += self.engine.step()
        started = started if phase == "prefill" else time.perf_counter()
        while self.engine.has_work:
            chunks += self.engine.step()
        seconds = time.perf_counter() - started
        assert len(chunks) == self._rows * workload.new_tokens and not any(chunk.error for chunk in chunks)
        return seconds

    def step_bytes(self, steps):
        """The weights and the cache that one row's decode step reads, on average."""
        cache = core_of(self.engine).runner.kv_cache
        weights = record_step_matmuls(self.engine, Workload(1, 8, 2).requests(self.engine)).weight_bytes
        return weights + (self._context + steps / 2) / cache.block_size * cache.block_bytes * len(cache.windows)


@pytest.mark.parametrize(("name", "weights", "rows", "context"), CASES)
def test_beside_the_fastest_peer(note, peers, bandwidth, shapes_folder, name, weights, rows, context):
    model = model_of(name, weights, shapes_folder)
    peers = [peer for peer in peers if name in (SMALL, "llama-1b") or peer.name == "llama.cpp"]
    trials = peer_search.search(peers, model, rows, min(context, 4096))
    ours = {"tiltlm": Ours(engine_of(model, None), rows)}
    if context >= 4096:
        ours["with an int8 cache"] = Ours(engine_of(model, "int8"), rows)
    prefill_rounds = 1 if context > 4096 else 9 if name == SMALL and context == 512 else 3
    rounds = {"prefill": prefill_rounds, "decode": 15 if rows == 1 else 7}

    with contextlib.ExitStack() as stack:
        start = functools.cache(
            lambda *peer: stack.enter_context(peer_search.start(peer[0], model, rows, context, peer[1]))
        )
        prefilled = set()
        for phase in ["decode"] if context < 512 else ["prefill"] if context == 512 else ["prefill", "decode"]:
            is_quick = context <= (4096 if phase == "decode" else 512)
            bests = peer_search.finalists(trials, phase, 3 if is_quick else 1)
            sides = ours | {f"{x.peer.name} {tuple(x.settings)}": start(x.peer, x.settings) for x in bests}
            for side in set(sides.values()) - prefilled if phase == "decode" else ():
                side.seconds("prefill", context)
            prefilled.update(sides.values())
            is_memory_bound = phase == "decode" and rows == 1 and name == "llama-1b"
            tokens, times, rates = context if phase == "prefill" else model.steps, {x: [] for x in sides}, []
            for _ in range(rounds[phase]):
                for label, side in sides.items():
                    times[label].append(side.seconds(phase, tokens))
                    if label in ours and is_memory_bound:
                        rates.append(bandwidth.bytes_per_second())

            peer = min(sides.keys() - ours.keys(), key=lambda label: statistics.median(times[label]))
            note(
                f"{phase}: "
                + "; ".join(f"{x} {rows * tokens / statistics.median(times[x]):,.1f} tokens/s" for x in sides)
            )
            for i, label in enumerate(ours):
                ratio = statistics.median(theirs / mine for mine, theirs in zip(times[label], times[peer], strict=True))
                line = f"{phase}: {label} is {ratio:.2f} times as fast as {peer}"
                if is_memory_bound:
                    read, limits = ours[label].step_bytes(tokens) * tokens, rates[i :: len(ours)]
                    share = statistics.median(read / x / rate for x, rate in zip(times[label], limits, strict=True))
                    line += f", and reads at {share:.0%} of {statistics.median(limits) / 1e9:.1f} GB/s"
                note(line)
