"""What a head sees of a text: the mean of the model's final hidden states."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache, pages_for
from tiltlm_engine.models.attention import Spans, span_attention
from tiltlm_engine.models.decoder import Decoder

BATCH_PAGES = {"cpu": 64, "cuda": 1024}


@torch.inference_mode()
def mean_states(decoder: Decoder, texts: Sequence[Sequence[int]], advance: Callable[[int], object]) -> Tensor:
    """[texts, H] in float32, on the CPU. `advance` is told how many more tokens have been run."""
    like = decoder.embedding
    pages = max(BATCH_PAGES[like.device.type], *(pages_for(len(text)) for text in texts))
    cache = PagedCache(pages, len(decoder.layers), decoder.kv_heads, decoder.head_dim, decoder.dtype, like.device)
    means = torch.empty(len(texts), like.shape[1])
    for batch in _batches(texts, pages):
        lengths = [len(texts[place]) for place in batch]
        table = np.arange(len(batch) * pages_for(max(lengths))).reshape(len(batch), -1)
        cache.clear(range(table.size))
        spans = Spans(table, np.zeros(len(batch), np.int64), np.array(lengths))
        tokens = torch.tensor(list(itertools.chain.from_iterable(texts[place] for place in batch)), device=like.device)
        states = decoder.hidden_states(tokens, span_attention(decoder, cache, spans), slice(None))
        means[batch] = torch.stack([own.mean(0) for own in states.float().split(lengths)]).cpu()
        advance(len(tokens))
    return means


def _batches(texts: Sequence[Sequence[int]], pages: int) -> Iterator[list[int]]:
    """Places of texts of like length, as many as the cache holds."""
    batch: list[int] = []
    for place in sorted(range(len(texts)), key=lambda place: len(texts[place])):
        if (len(batch) + 1) * pages_for(len(texts[place])) > pages:
            yield batch
            batch = []
        batch.append(place)
    yield batch
