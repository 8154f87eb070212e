"""The general path: any other model, through transformers' `generate`, one batch of like lengths at a time."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.models.output_head import Logits, logit_width
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.runners.base import check_fits
from tiltlm_engine.runners.stepwise import NEUTRAL_SETTINGS, StepwiseGenerate
from tiltlm_engine.scheduler.share import PplmBudget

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
        self._batch: list[Row] = []  # a search has a place for each beam, and its one row has them all at first
        self._parents: list[int] = []  # the place whose past each place takes over at the next step
        self._running: set[Row] = set()
        self._generate: StepwiseGenerate | None = None
        self._width = 0  # tokens that each row of the batch holds, padding included
        self.cache_bytes_total, self.prompt_tokens = memory, 0

    @property
    def cache_bytes_used(self) -> int:
        return len(self._batch) * self._width * self._token_bytes

    def check(self, job: Job) -> None:
        check_fits(
            (len(job.source_ids) + job.most_cached) * job.request.num_beams * self._token_bytes, self.cache_bytes_total
        )

    def most_tokens(self, job: Job) -> int:
        return min(
            self.cache_bytes_total // (self._token_bytes * job.request.num_beams) - len(job.given_ids),
            OPEN_ENDED_TOKENS,
        )

    def admit(self, waiting: Iterable[Job], room: int, budget: PplmBudget) -> list[Row]:
        if self._batch:
            return []
        shortest, longest, steps = self._positions, 0, 0
        for job in itertools.islice(waiting, 4 * room):  # the oldest job always fits, so none starves
            length, beams = len(job.given_ids), job.request.num_beams
            low, high, most = min(shortest, length), max(longest, length), max(steps, job.request.max_tokens)
            alike = high == low if self._recurrent else high <= max(2 * low, low + FREE_PADDING)
            held = self.cache_bytes_total // ((high + most - 1) * self._token_bytes)
            fitting = (min(room if self._batch else max(room, beams), held) - len(self._batch)) // beams
            if alike and (job.source_ids or high + most <= self._positions) and fitting > 0:
                shortest, longest, steps = low, high, most
                self._batch += [row for _ in range(min(fitting, job.waiting)) for row in [Row.next_of(job)] * beams]
        self._running = set(self._batch)
        return list(dict.fromkeys(self._batch))

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Logits | None]:
        if self._generate is None:
            self._generate = self._start()
            scores = self._generate.step(None)
        else:  # an ended row idles along
            scores = self._generate.step(([row.tokens[-1] for row in self._batch], self._parents))
            self._width += 1
        self._parents = list(range(len(self._batch)))
        places = {row: place for place, row in enumerate(self._batch) if row in self._running}
        own = scores[list(places.values()), : self._vocab]
        return list(places), Logits(F.pad(own, (0, logit_width(self._vocab) - self._vocab), value=-math.inf))

    def branch(self, beams: Sequence[Row], children: Mapping[Row, Row]) -> None:
        self._running = self._running.difference(beams).union(children)
        sources = {row: place for place, row in enumerate(self._batch) if row in beams}
        places = [place for place, row in enumerate(self._batch) if row in sources]
        for place, child in zip(places, itertools.cycle(children), strict=False):
            self._batch[place], self._parents[place] = child, sources[children[child]]

    def release(self, row: Row) -> None:
        self._running.remove(row)
        if not self._running:
            if self._generate:
                self._generate.close()
            self._batch, self._generate, self._width = [], None, 0

    def forget(self, job: Job) -> None:
        """Nothing is kept for a job beyond its rows."""

    def _start(self) -> StepwiseGenerate:
        prompts, device = [row.job.given_ids for row in self._batch], self._model.device
        self._width = max(map(len, prompts))
        self.prompt_tokens += sum(len(row.job.given_ids) for row in self._running)
        side = "right" if self._model.config.is_encoder_decoder else "left"
        rows, pad = list(map(torch.tensor, prompts)), self._model.generation_config.pad_token_id
        pad = pad if pad in range(self._vocab) else 0  # the checkpoint's rules see it as a token of the prompt
        ids = pad_sequence(rows, True, pad, side).to(device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side).to(device)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        if self._model.config.is_encoder_decoder:
            inputs["encoder_outputs"] = self._encoded(ids, mask)
        return StepwiseGenerate(self._model, inputs, max(row.job.request.max_tokens for row in self._batch))

    def _encoded(self, ids: Tensor, mask: Tensor) -> Any:
        """Each prompt is encoded once, however many rows and requests have it."""
        from transformers.modeling_outputs import BaseModelOutput

        distinct, places = torch.stack([ids, mask], 1).unique(dim=0, return_inverse=True)
        own_ids, own_mask = (part.contiguous() for part in distinct.unbind(1))
        return BaseModelOutput(self._model.get_encoder()(input_ids=own_ids, attention_mask=own_mask)[0][places])


def _cache_bytes_a_token(model: Any) -> int:
    """An estimate from the configuration, as if every layer attended to every token."""
    config = model.config.get_text_config()
    hidden, heads = model.get_input_embeddings().weight.shape[1], getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * getattr(config, "num_hidden_layers", 1) * kv_heads * head_dim * model.dtype.itemsize
