"""The log-probabilities of a prompt's own tokens, gathered as its pieces run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.transfer import download, upload

BLOCK = 128  # positions whose logits exist at once
LOWEST = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class PromptScores:
    def __init__(self, ids: list[int], best: int) -> None:
        self._ids, self._best = ids, best
        # Each token after the first, its log-probability, and the best tokens in its place.
        self.steps: list[tuple[int, float, list[tuple[int, float]]]] = []

    @property
    def next(self) -> int:
        """The first position whose final state is still needed."""
        return len(self.steps)

    @property
    def missing(self) -> int:
        return len(self._ids) - 1 - self.next

    def add(self, start: int, states: Tensor, head: Callable[[Tensor], Tensor]) -> None:
        """`states` are those from position `start` on, which is at most `next`. `head` gives their logits."""
        states = states[self.next - start :][: self.missing]
        if not len(states):
            return
        targets, parts = upload(self._ids[self.next + 1 :][: len(states)], states.device), []
        for own, wanted in zip(states.split(BLOCK), targets.split(BLOCK), strict=True):
            logprobs = head(own).log_softmax(1, dtype=torch.float32)
            logprobs.nan_to_num_(LOWEST, neginf=LOWEST)
            parts.append((wanted, logprobs.gather(1, wanted[:, None])[:, 0], *logprobs.topk(self._best)))
        columns = (x.tolist() for x in download([torch.cat(own) for own in zip(*parts, strict=True)]))
        self.steps += [(x, y, list(zip(ids, best, strict=True))) for x, y, best, ids in zip(*columns, strict=True)]

    def fields(self) -> dict[str, Any]:
        """Of a `Completion`."""
        return {
            "prompt_token_ids": self._ids.copy(),
            "prompt_logprobs": [None, *(value for _, value, _ in self.steps)],
            "prompt_top_logprobs": [None, *(best.copy() for *_, best in self.steps)] if self._best else None,
        }
