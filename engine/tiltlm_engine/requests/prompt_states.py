"""The outputs of some decoder layers for a prompt's own tokens, gathered as its chunks are prefilled."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

Pool = Literal["mean", "last"] | None


class PromptStates:
    def __init__(self, num_tokens: int, layers: list[int], width: int, pool: Pool) -> None:
        self.layers, self._pool, self._num_tokens = layers, pool, num_tokens
        self.shape = (len(layers), width) if pool else (len(layers), num_tokens, width)
        self.position = num_tokens - 1 if pool == "last" else 0  # the first whose states are still needed
        self._states: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        return self.position == self._num_tokens

    def add(self, outputs: Mapping[int, Tensor]) -> None:
        """Takes each layer's output from `position` on, [tokens, width]."""
        states = torch.stack([outputs[layer] for layer in self.layers]).float()
        if self._states is None:
            with torch.inference_mode(False):  # so that the caller gets an ordinary tensor
                self._states = torch.zeros(self.shape, dtype=torch.float32)
        if self._pool:
            self._states += (states.sum(1) / (self._num_tokens if self._pool == "mean" else 1)).cpu()
        else:
            self._states[:, self.position : self.position + states.shape[1]] = states
        self.position += states.shape[1]

    def result(self) -> Tensor:
        assert self._states is not None and self.is_complete
        return self._states
