"""Perplexity under any causal model."""

import math
import os
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.models.loader.pretrained import load_model, load_tokenizer, model_positions, pinned
from tiltlm_engine.models.loader.weights import pack_linears
from tiltlm_engine.text.vocabulary import Vocabulary

BATCH_TOKENS, LONGEST_WINDOW = 1024, 2048
Window = tuple[int, list[int], int]  # the sample's place, tokens, and the first of them that is scored


class Perplexity:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        name, revision = pinned(name)
        self._model = pack_linears(load_model(name, dtype, revision=revision).to(device))
        self._vocabulary = Vocabulary(load_tokenizer(name, revision))
        self._span = min(model_positions(self._model), LONGEST_WINDOW)

    @torch.inference_mode()
    def of(self, samples: Sequence[tuple[str, str]], advance: Callable[[float], object]) -> list[float]:
        """Of each text, given its prompt. NaN where there is no token to score."""
        windows = [window for place, sample in enumerate(samples) for window in self._windows(place, *sample)]
        windows.sort(key=lambda window: len(window[1]))
        losses, counts, total = [0.0] * len(samples), [0] * len(samples), len(windows)
        while windows:
            batch = [windows.pop() for _ in range(min(max(BATCH_TOKENS // len(windows[-1][1]), 1), len(windows)))]
            # Padding stands on the right, where a causal model needs no mask.
            ids = pad_sequence([torch.tensor(tokens) for _, tokens, _ in batch], batch_first=True).to(
                self._model.device
            )
            scores = self._model(ids[:, :-1], use_cache=False).logits
            for (place, tokens, first), own, logits in zip(batch, ids, scores, strict=True):
                end = len(tokens)
                scored = logits[first - 1 : end - 1].float()
                losses[place] += float(F.cross_entropy(scored, own[first:end], reduction="sum"))
                counts[place] += end - first
            advance(len(batch) / total * len(samples))
        return [math.exp(loss / count) if count else math.nan for loss, count in zip(losses, counts, strict=True)]

    def _windows(self, place: int, prompt: str, text: str) -> Iterator[Window]:
        """A text past the model's positions is scored in windows that overlap by half."""
        given, ids = map(self._vocabulary.encode_prompt, (prompt, prompt + text))
        # A token that spans the join counts as the text's. The very first has nothing to follow.
        first = max(len(os.path.commonprefix([given, ids])), 1)
        while first < len(ids):
            start = max(min(first - self._span // 2, len(ids) - self._span), 0)
            yield place, ids[start : start + self._span], first - start
            first = start + self._span
