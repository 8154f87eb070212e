"""The logprobs of a prompt's own tokens, gathered as its chunks are prefilled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.transfer import download, upload

CHUNK = 128  # positions whose logits exist at once
LOWEST = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class PromptLogprobs:
    def __init__(self, token_ids: list[int], top_k: int) -> None:
        self._token_ids, self._top_k = token_ids, top_k
        self.entries: list[tuple[float, list[tuple[int, float]]]] = []  # from the second token on: logprob and top-k

    @property
    def num_missing(self) -> int:
        return len(self._token_ids) - 1 - len(self.entries)  # tokens still to score; the first has no logprob

    def add(self, hidden_states: Tensor, lm_head: Callable[[Tensor], Tensor]) -> None:
        """Scores the next tokens, given the hidden states from position `len(entries)` on."""
        if not len(hidden_states := hidden_states[: self.num_missing]):
            return
        targets = upload(self._token_ids[len(self.entries) + 1 :][: len(hidden_states)], hidden_states.device)
        parts = []
        for states, token_ids in zip(hidden_states.split(CHUNK), targets.split(CHUNK), strict=True):
            logprobs = lm_head(states).log_softmax(1, dtype=torch.float32).nan_to_num_(LOWEST, neginf=LOWEST)
            parts.append((logprobs.gather(1, token_ids[:, None])[:, 0], *logprobs.topk(self._top_k)))
        columns = (x.tolist() for x in download([torch.cat(column) for column in zip(*parts, strict=True)]))
        self.entries += [(x, list(zip(ids, values, strict=True))) for x, values, ids in zip(*columns, strict=True)]

    def completion_fields(self) -> dict[str, Any]:
        return {
            "prompt_token_ids": self._token_ids.copy(),
            "prompt_logprobs": [None, *(logprob for logprob, _ in self.entries)],
            "prompt_top_logprobs": [None, *(top.copy() for _, top in self.entries)] if self._top_k else None,
        }
