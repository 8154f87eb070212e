"""GPU warm-up: compiles kernels and captures CUDA graphs before the first request, by running dummy requests."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tiltlm_engine.assets.heads import Head
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.builtin import PPLM, Guidance, LogitBias, Lookahead, Probe, Steer
from tiltlm_engine.controls.pplm.params import MAX_HORIZON
from tiltlm_engine.core import Core
from tiltlm_engine.models.graphs import batch_size_bucket
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import Request
from tiltlm_engine.runners.model_runner import ModelRunner
from tiltlm_kernels.quantised import QuantisedWeight
from tiltlm_kernels.transfer import download

PROMPT = [1, 2, 3] * 6  # long enough to take the quantised matmul kernel for large batches
LONG_PROMPT_TOKENS = 1024
CHECKED_TOKENS = 4  # one from the replayed prefill, one while capturing, and two replayed
StepRecord = tuple[np.ndarray, int]  # a step's last logits, and its sampled token
SAMPLER_CASES: dict[str, dict[str, Any]] = {
    "plain steps": {},
    "biased steps": {"controls": [LogitBias({0: 1.0}, once=True)]},
    "steps with penalties": {"repetition_penalty": 1.5},
}


def warm_up(core: Core) -> None:
    """Checks each kind of step's CUDA graph against eager mode, then captures ordinary steps at every batch size."""
    runner = core.runner if isinstance(core.runner, ModelRunner) else None
    started, logger = time.perf_counter(), logging.getLogger("tiltlm")
    logger.info("warming up: compiling kernels, which are then kept on disk, and capturing graphs")
    controls = _control_cases(runner) if runner else {}
    stages: list[tuple[str, Callable[[], object]]] = [
        (name, partial(_check_graphs, core, name, fields)) for name, fields in (controls | SAMPLER_CASES).items()
    ]
    if runner and isinstance(runner.model.lm_head.projection.weight, QuantisedWeight):
        stages.append(("PPLM", partial(_compile_large_backward, core, runner, controls["PPLM"]["controls"][0])))
    if runner and runner.model.has_experts:
        # Experts take other tiles once each has many tokens.
        length = min(LONG_PROMPT_TOKENS, core.positions - 1)
        stages.append(("a long prompt", partial(_run_isolated, core, Request([1] * length, max_tokens=1))))
    if runner:
        stages.append(("prompts of each size", partial(_capture_prefills, core, runner)))
        # Asking for logprobs captures the forward-only graph, used by all steps that sample outside it
        sweeps = SAMPLER_CASES | {"other steps": {"logprobs": 0}}
        stages += [(f"{name} of each size", partial(_capture_graphs, core, fields)) for name, fields in sweeps.items()]
    try:
        for number, (name, stage) in enumerate(stages, 1):
            _show_progress(f"warming up, {number} of {len(stages)}: {name}")
            try:
                stage()
            except RequestError as error:
                logger.warning("the warm-up of %s failed: %s", name, error)
                if name not in controls:  # the rest would fail in the same way
                    break
    finally:
        _show_progress("")
    core.reset_prefix_cache()
    core.reset_counters()
    logger.info("warmed up in %.1f s", time.perf_counter() - started)


def _control_cases(runner: ModelRunner) -> dict[str, dict[str, Any]]:
    """Returns request fields for DRY, and for each control that runs in the model, with a random head and vector."""
    hidden_size = runner.model.embed_tokens.shape[1]
    weight = torch.randn(2, hidden_size, generator=torch.Generator().manual_seed(0)) / hidden_size
    head_target: dict[str, Any] = {"head": Head(weight, torch.zeros(2), ("no", "yes")), "label": 1}
    controls = {
        "PPLM": PPLM(**head_target, iterations=2),
        "look-ahead": Lookahead(**head_target),
        "guidance": Guidance("a"),
        "vectors": Steer(Vector({0: weight[0]})),
        "probes": Steer(Vector({0: weight[0]}), when=Probe(Vector({0: weight[1]}), pool="mean", above=0)),
    }
    return {name: {"controls": [control]} for name, control in controls.items()} | {"DRY": {"dry_multiplier": 0.8}}


def _check_graphs(core: Core, name: str, fields: dict[str, Any]) -> None:
    """Runs a request eagerly and then with CUDA graphs, and turns all graphs off if the results differ."""
    request, runner = Request(PROMPT, max_tokens=CHECKED_TOKENS, ignore_eos=True, seed=0, **fields), core.runner
    if not (isinstance(runner, ModelRunner) and runner.graphs.enabled):
        _run_isolated(core, request)
        return
    with runner.graphs.paused():
        eager = _record_steps(core, runner, request)
    tolerance = torch.finfo(runner.model.dtype).eps ** 0.5
    try:
        mismatch = _describe_mismatch(eager, _record_steps(core, runner, request), tolerance)
    except RequestError as error:
        if error.code == "out_of_memory":
            raise
        mismatch = error.message
    if mismatch:
        runner.graphs.turn_off(name, mismatch)


def _describe_mismatch(eager: list[StepRecord], replayed: list[StepRecord], tolerance: float) -> str | None:
    """Returns how the replayed steps' logits or tokens differ from the eager ones, or None if they agree."""
    exact = True
    for (logits, token), (replayed_logits, replayed_token) in zip(eager, replayed, strict=True):
        error, spread = np.linalg.norm(replayed_logits - logits), np.linalg.norm(logits - logits.mean())
        exact &= bool(error == 0)
        if not error <= tolerance * spread:
            return f"its logits are {error:.3g} from the eager ones, whose norm is {spread:.3g}"
        if replayed_token != token:  # if rounding broke a tie, the later steps have different inputs
            return f"it drew {replayed_token} from the logits that gave the eager step {token}" if exact else None
    return None


def _record_steps(core: Core, runner: ModelRunner, request: Request) -> list[StepRecord]:
    """Runs the request, and returns each step's logits and sampled token, to compare eager and graph runs."""
    lm_head, logits = runner.model.lm_head, list[np.ndarray]()
    last_logits = torch.zeros(lm_head.vocab_size, dtype=torch.float32, device=runner.device)
    lm_head.probe = last_logits  # the LM head copies its first row of logits here, even inside a CUDA graph
    try:
        if runner.graphs.enabled:  # a shape's first use runs eagerly
            _generate(core, [replace(request, max_tokens=1)])
            core.reset_prefix_cache()
        tokens = _run_isolated(core, request, lambda: logits.extend(download([last_logits])))
    finally:
        lm_head.probe = None
    return list(zip(logits, tokens, strict=False))


def _compile_large_backward(core: Core, runner: ModelRunner, control: PPLM) -> None:
    """Runs PPLM on many rows, to compile the quantised matmul kernel that its backward pass uses for large batches."""
    request = Request([1, 2], n=len(PROMPT), max_tokens=1, controls=[replace(control, horizon=MAX_HORIZON)])
    with runner.graphs.paused():
        _run_isolated(core, request)


def _run_isolated(core: Core, request: Request, after_step: Callable[[], object] = lambda: None) -> list[int]:
    """Returns a request's tokens, then drops the graphs and the KV cache, since a prefix hit would change rounding."""
    try:
        return _generate(core, [request], after_step)
    finally:
        core.restart()


def _capture_prefills(core: Core, runner: ModelRunner) -> None:
    runner.capture_prefills(core.sampler.last_token_ids)


def _capture_graphs(core: Core, fields: dict[str, Any]) -> None:
    """Captures a graph for each batch size bucket, by running a full batch that shrinks by a bucket each step."""
    max_batch = core.config.max_batch
    sizes = {min(batch_size_bucket(rows), max_batch) for rows in range(1, max_batch + 1)}
    lengths = [1 + sum(row < size for size in sizes) for row in range(max_batch)]
    _generate(core, [Request([1], max_tokens=length, ignore_eos=True, temperature=0, **fields) for length in lengths])
    # The graph that samples after a prefill has been captured for the whole batch, and now is for each smaller one.
    for power in reversed(range((max_batch - 1).bit_length())):
        _generate(core, [Request([1], max_tokens=1, temperature=0, **fields)] * 2**power)


def _generate(core: Core, requests: Sequence[Request], after_step: Callable[[], object] = lambda: None) -> list[int]:
    """Runs the requests to completion and returns all their tokens, or raises the first error."""
    outbox: list[Chunk] = []
    for request in requests:
        with contextlib.suppress(RequestError):  # too long for the cache
            core.add_request(core.prepare(request), outbox, streams=False)
    while core.has_work:
        core.step()
        after_step()
    if error := next((chunk.error for chunk in outbox if chunk.error), None):
        raise error
    return [token for chunk in outbox for token in chunk.token_ids]


def _show_progress(line: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
