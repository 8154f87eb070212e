"""A batch of whole texts through the model, each under one of some trial vectors."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.models.attention import TextAttention
from tiltlm_engine.models.decoder import Decoder, traced_states
from tiltlm_engine.models.output_head import OutputHead
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.transfer import upload


@dataclass(frozen=True)
class Text:
    ids: tuple[int, ...]
    prompt: int  # so many of the ids are only read. A vector acts from the last of them on, as in a request


class TextPass:
    def __init__(self, decoder: Decoder, head: OutputHead, texts: Sequence[Text]) -> None:
        self._decoder, self._head, device = decoder, head, decoder.embedding.device
        lengths = [len(text.ids) - 1 for text in texts]
        self._attention, self._firsts = TextAttention(lengths, device), [text.prompt - 1 for text in texts]
        self._tokens = upload([*itertools.chain.from_iterable(text.ids[:-1] for text in texts)], device)
        self._owners = upload(np.arange(len(texts)).repeat(lengths), device)
        self._steered = (self._attention.positions >= upload(self._firsts, device)[self._owners]).nonzero()[:, 0]
        self.targets = upload([*itertools.chain.from_iterable(text.ids[text.prompt :] for text in texts)], device)
        self.owners = self._owners[self._steered]  # the text of each target

    def logprobs(self, table: Tensor, rows: Sequence[int]) -> Tensor:
        """[targets, width]. `table` is [vectors, blocks, H], and each text takes one of its `rows`."""
        states = self._decoder.hidden_states(self._tokens, self._attention, self._steered, self._steering(table, rows))
        return self._head(states).values.float().log_softmax(1)

    def gradient(self, table: Tensor, rows: Sequence[int], slopes: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The table's gradient, and the median length of each block's output. `slopes` gives the logits' gradient."""
        grad, sizes = torch.zeros_like(table), table.new_zeros(table.shape[1])
        shares = torch.eye(len(table), device=table.device)[upload(rows, table.device)[self.owners]].T

        def watch(block: int, output: Tensor, carried: Tensor) -> None:
            grad[:, block] = shares @ carried[self._steered]
            sizes[block] = output[self._steered].float().norm(dim=1).quantile(0.5)

        inputs = self._decoder.embedded(self._tokens)
        states, back = traced_states(self._decoder, inputs, self._attention, self._steering(table, rows), watch)
        by_state = torch.zeros_like(states, dtype=torch.float32)
        logits = self._head(states[self._steered]).values.float()
        by_state[self._steered] = self._head.back(slopes(logits), logits)
        back(by_state)
        return grad, sizes

    def _steering(self, table: Tensor, rows: Sequence[int]) -> Steering:
        terms = [[(row, 1, first, 0)] for row, first in zip(rows, self._firsts, strict=True)]
        return Steering(table, upload(terms, table.device, torch.float32), 1, self._owners)
