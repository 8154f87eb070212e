"""The benchmark's baseline: transformers' `generate` on the same requests."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from tiltlm.bench.timing import Run
from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request


class TimingStreamer:
    """A streamer that records when each `put` comes: first for the prompts, and then for each step's tokens."""

    def __init__(self) -> None:
        """Starts the clock of a `generate` streamer that records when each step's tokens arrive."""
        self.started, self.times = time.perf_counter(), list[float]()

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter() - self.started)  # `generate` streams the prompts, then each step

    def end(self) -> None:
        self.seconds = time.perf_counter() - self.started


def transformers_timer(model: Any, engine: Engine, requests: Sequence[Request]) -> Callable[[], Run]:
    """Returns a function that times `generate` on the requests, which must differ only in their prompts.

    Their logit biases become one constant vector. Unlike the engine, it never turns off or decays a bias, runs no
    other control, and does not detokenise.
    """
    prepared = core_of(engine).prepare(requests[0])
    bias = torch.zeros(model.get_output_embeddings().weight.shape[0])
    for term in prepared.bias.terms:
        bias[term.row.tokens] += term.scale * term.row.values
    bias = bias.to(model.device)
    processors = [lambda _, scores: scores.add_(bias)] if prepared.bias.terms else []
    model.generation_config = GenerationConfig(pad_token_id=0)  # no EOS token, and none of the checkpoint's settings
    settings = {"do_sample": True, "top_k": prepared.top_k, "max_new_tokens": requests[0].max_tokens}

    @torch.inference_mode()
    def run() -> Run:
        streamer = TimingStreamer()
        ids = torch.tensor([request.prompt for request in requests], device=model.device)
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, logits_processor=processors, streamer=streamer, **settings)
        return Run(np.tile(streamer.times[1:], (len(requests), 1)), streamer.seconds)

    return run
