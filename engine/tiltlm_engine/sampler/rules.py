"""A causal checkpoint's logits processors, such as `suppress_tokens`, applied as transformers' `generate` does."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.transfer import upload


class Rules:
    """Rules on single tokens are one bias, which a graph can hold. The others read each row's tokens on the host."""

    def __init__(self, checkpoint: Checkpoint, vocab: int, device: torch.device) -> None:
        rules, self._eos = dict(checkpoint.rules), sorted(checkpoint.eos)
        given = rules.pop("sequence_bias", [])
        biases = {tuple(ids): float(bias) for ids, bias in (given.items() if isinstance(given, dict) else given)}
        banned = [ids for ids in rules.pop("bad_words_ids", []) if len(ids) > 1 or ids[0] not in self._eos]
        banned += [[token] for token in rules.pop("suppress_tokens", [])]
        biases |= dict.fromkeys(map(tuple, banned), -math.inf)
        bias = np.zeros((2, logit_width(vocab)), np.float32)  # for any token; and besides, for an output's first
        singles = {ids[0]: value for ids, value in biases.items() if len(ids) == 1 and 0 <= ids[0] < vocab}
        bias[0, list(singles)] = list(singles.values())
        bias[1, [token for token in rules.pop("begin_suppress_tokens", []) if 0 <= token < vocab]] = -math.inf
        self.bias, self._first_bias = upload(bias, device)
        longer = {ids: value for ids, value in biases.items() if len(ids) > 1 and max(ids) < vocab}
        self._sequences = transformers.SequenceBiasLogitsProcessor(longer) if longer else None
        self._others, self.reads_tokens = rules, bool(rules or longer)

    def apply_(self, logits: Tensor, owners: np.ndarray, slots: Slots) -> None:
        """`owners` has the slot of each row of the float32 logits."""
        for row, slot in enumerate(owners.tolist() if self.reads_tokens else ()):
            ids = upload(slots.tokens[slot, : slots.length[slot]].copy(), logits.device)[None]
            for processor in self._processors(ids[:, : slots.prompt_length[slot]]):
                logits[row : row + 1] = processor(ids, logits[row : row + 1])
        logits += self.bias
        if len(first := np.flatnonzero(slots.generated(owners) == 0)):
            logits[upload(first, logits.device)] += self._first_bias

    def _processors(self, prompt: Tensor) -> Iterator[Any]:
        """To `generate`, a causal model's prompt is also the encoder's input."""
        if self._sequences:
            yield self._sequences
        if penalty := self._others.get("encoder_repetition_penalty"):
            yield transformers.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), prompt)
        if size := self._others.get("no_repeat_ngram_size"):
            yield transformers.NoRepeatNGramLogitsProcessor(size)
        if size := self._others.get("encoder_no_repeat_ngram_size"):
            yield transformers.EncoderNoRepeatNGramLogitsProcessor(size, prompt)
        if (token := self._others.get("forced_bos_token_id")) is not None:
            yield transformers.ForcedBOSTokenLogitsProcessor(token)
        if decay := self._others.get("exponential_decay_length_penalty"):
            yield transformers.ExponentialDecayLengthPenalty(decay, self._eos, prompt.shape[1])
