"""The general path: any causal model, through transformers' `generate`, one batch of like lengths at a time."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tiltlm_engine.budget import PplmBudget
from tiltlm_engine.job import Job
from tiltlm_engine.model.output_head import Logits, logit_width
from tiltlm_engine.model.runner import check_fits
from tiltlm_engine.model.stepwise import NEUTRAL_SETTINGS, StepwiseGenerate
from tiltlm_engine.row import Row

FREE_PADDING = 32  # tokens; past this, prompts share a batch only within a factor of two
OPEN_ENDED_TOKENS = 2048  # a batch is planned for its longest row, so more would leave no room for others


class GeneralPath:
    def __init__(self, model: Any, vocab: int, positions: int, memory: int) -> None:
        """`model` is the engine's own copy, and its generation settings are replaced."""
        for name, value in NEUTRAL_SETTINGS.items():
            setattr(model.generation_config, name, value)
        self._model, self._vocab, self._positions = model, vocab, positions
        self._token_bytes = _cache_bytes_a_token(model)
        # A model with no attention may take padding into its state, whatever the mask says.
        self._recurrent = not getattr(model.config.get_text_config(), "num_attention_heads", None)
        self._batch: list[Row] = []
        self._running: set[Row] = set()
        self._generate: StepwiseGenerate | None = None
        self._width = 0  # tokens that each row of the batch holds, padding included
        self.cache_bytes_total, self.prompt_tokens = memory, 0

    @property
    def cache_bytes_used(self) -> int:
        return len(self._batch) * self._width * self._token_bytes

    def check(self, job: Job) -> None:
        check_fits(job.most_cached * self._token_bytes, self.cache_bytes_total)

    def most_tokens(self, job: Job) -> int:
        return min(self.cache_bytes_total // self._token_bytes - len(job.prompt_ids) + 1, OPEN_ENDED_TOKENS)

    def admit(self, waiting: Iterable[Job], room: int, budget: PplmBudget) -> list[Row]:
        if self._batch:
            return []
        shortest, longest, steps = self._positions, 0, 0
        for job in itertools.islice(waiting, 4 * room):  # the oldest job always fits, so none starves
            length = len(job.prompt_ids)
            low, high, most = min(shortest, length), max(longest, length), max(steps, job.request.max_tokens)
            alike = high == low if self._recurrent else high <= max(2 * low, low + FREE_PADDING)
            fitting = min(room, self.cache_bytes_total // ((high + most - 1) * self._token_bytes)) - len(self._batch)
            if alike and high + most <= self._positions and fitting > 0:
                shortest, longest, steps = low, high, most
                self._batch += [Row.next_of(job) for _ in range(min(fitting, job.waiting))]
        self._running = set(self._batch)
        return list(self._batch)

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Logits | None]:
        if self._generate is None:
            self._generate = self._start()
            scores = self._generate.step(None)
        else:
            scores = self._generate.step([row.tokens[-1] for row in self._batch])  # an ended row idles along
            self._width += 1
        places = [place for place, row in enumerate(self._batch) if row in self._running]
        padded = F.pad(scores[places, : self._vocab], (0, logit_width(self._vocab) - self._vocab), value=-math.inf)
        return [self._batch[place] for place in places], Logits(padded)

    def release(self, row: Row) -> None:
        self._running.remove(row)
        if not self._running:
            if self._generate:
                self._generate.close()
            self._batch, self._generate, self._width = [], None, 0

    def forget(self, job: Job) -> None:
        """Nothing is kept for a job beyond its rows."""

    def _start(self) -> StepwiseGenerate:
        prompts, device = [row.tokens for row in self._batch], self._model.device
        self._width = width = max(map(len, prompts))
        self.prompt_tokens += sum(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        return StepwiseGenerate(self._model, ids, mask, max(row.job.request.max_tokens for row in self._batch))


def _cache_bytes_a_token(model: Any) -> int:
    """An estimate from the configuration, as if every layer attended to every token."""
    config = model.config.get_text_config()
    hidden, heads = model.get_input_embeddings().weight.shape[1], getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * getattr(config, "num_hidden_layers", 1) * kv_heads * head_dim * model.dtype.itemsize
