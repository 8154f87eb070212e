"""Requests that arrive at random times, with lengths that vary and a mix of controls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Fields = dict[str, Any]


@dataclass(frozen=True)
class Arrival:
    due: float  # seconds from the start
    fields: Fields


@dataclass(frozen=True)
class Traffic:
    count: int
    prompt_tokens: int
    new_tokens: int
    range_ratio: float  # a length is drawn evenly from within this share of its mean
    mix: Sequence[tuple[float, Fields]]  # shares, which sum to 1, and the fields that each brings
    rows: Sequence[Fields] = ()  # from a file, in place of random prompts
    seed: int = 0

    def arrivals(self, rate: float, prompt_of: Callable[[int], Any]) -> list[Arrival]:
        """Every round has the same times, lengths and controls. `prompt_of` gives a fresh prompt of some length."""
        draw = np.random.default_rng(self.seed)
        gaps = draw.exponential(size=self.count)
        # Stretched to end when the mean says, so that the rate is the one asked for.
        times = np.zeros(self.count) if math.isinf(rate) else gaps.cumsum() / gaps.sum() * self.count / rate
        prompts, outputs = (self._lengths(draw, mean) for mean in (self.prompt_tokens, self.new_tokens))
        bounds = np.cumsum([share for share, _ in self.mix])[:-1]
        kinds = draw.permutation(bounds.searchsorted((np.arange(self.count) + 0.5) / self.count))
        arrivals = []
        for place, (due, kind) in enumerate(zip(times.tolist(), kinds.tolist(), strict=True)):
            own = self.rows[place % len(self.rows)] if self.rows else {"prompt": prompt_of(prompts[place])}
            usual = {"max_tokens": outputs[place], "ignore_eos": True, "seed": place}
            arrivals.append(Arrival(due, usual | self.mix[kind][1] | own | {"n": 1}))
        return arrivals

    def _lengths(self, draw: np.random.Generator, mean: int) -> list[int]:
        reach = math.floor(mean * self.range_ratio)
        return draw.integers(mean - reach, mean + reach, self.count, endpoint=True).tolist()
