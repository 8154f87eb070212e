"""Scores texts' perplexity under any causal language model."""

import math
import os
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.models.loader.pretrained import load_model, load_tokenizer, model_positions, split_revision
from tiltlm_engine.models.loader.weights import pack_linears
from tiltlm_engine.text.vocabulary import Vocabulary

BATCH_TOKENS, MAX_WINDOW = 1024, 2048
Window = tuple[int, list[int], int]  # the sample's index, token ids, and the position of the first one to score


class Perplexity:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        name, revision = split_revision(name)
        self._model = pack_linears(load_model(name, dtype, revision=revision).to(device))
        self._vocabulary = Vocabulary(load_tokenizer(name, revision))
        self._window_size = min(model_positions(self._model), MAX_WINDOW)

    @torch.inference_mode()
    def score(self, samples: Sequence[tuple[str, str]], advance: Callable[[float], object]) -> list[float]:
        """Returns the perplexity of each (prompt, text) pair's text, or NaN where it has no token to score."""
        windows = [window for i, sample in enumerate(samples) for window in self._windows(i, *sample)]
        windows.sort(key=lambda window: len(window[1]))
        losses, counts, num_windows = [0.0] * len(samples), [0] * len(samples), len(windows)
        while windows:
            batch = [windows.pop() for _ in range(min(max(BATCH_TOKENS // len(windows[-1][1]), 1), len(windows)))]
            rows = [torch.tensor(tokens) for _, tokens, _ in batch]
            ids = pad_sequence(rows, batch_first=True).to(self._model.device)  # right padding needs no attention mask
            batch_logits = self._model(ids[:, :-1], use_cache=False).logits
            for (i, tokens, first), row, logits in zip(batch, ids, batch_logits, strict=True):
                end = len(tokens)
                scored = logits[first - 1 : end - 1].float()
                losses[i] += float(F.cross_entropy(scored, row[first:end], reduction="sum"))
                counts[i] += end - first
            advance(len(batch) / num_windows * len(samples))
        return [math.exp(loss / count) if count else math.nan for loss, count in zip(losses, counts, strict=True)]

    def _windows(self, index: int, prompt: str, text: str) -> Iterator[Window]:
        """Yields (sample index, token ids, first position to score) windows. A long text's windows overlap by half."""
        prompt_ids, ids = map(self._vocabulary.encode_prompt, (prompt, prompt + text))
        # A token that spans the prompt's end counts as the text's. Token 0 has no context, so it is never scored.
        first = max(len(os.path.commonprefix([prompt_ids, ids])), 1)
        while first < len(ids):
            start = max(min(first - self._window_size // 2, len(ids) - self._window_size), 0)
            yield index, ids[start : start + self._window_size], first - start
            first = start + self._window_size
