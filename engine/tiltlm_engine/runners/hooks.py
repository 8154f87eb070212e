"""Vectors on the general path: a forward hook on each block, for as long as one batch runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tiltlm_engine.models.steering import SlotVectors, VectorTerm
from tiltlm_kernels.layers.torch_blocks import shifted
from tiltlm_kernels.transfer import upload


def blocks_of(model: Any) -> Sequence[torch.nn.Module]:
    """The decoder's. transformers gives them no one name, but they are its largest list of modules."""
    has_encoder = model.config.is_encoder_decoder or model.config.get_text_config() is not model.config
    decoder = model.get_decoder() if has_encoder else model
    lists = [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda own: sum(x.numel() for x in own.parameters()), default=[]))


class VectorHooks:
    def __init__(self, model: Any, terms: Sequence[Sequence[VectorTerm]], lengths: Sequence[int]) -> None:
        """Each row of the batch has its terms, and the length of the prompt that its output continues."""
        blocks, config = blocks_of(model), model.config.get_text_config(decoder=True)
        # Gemma 3n stacks its AltUp streams in front, and attention and the MLP read only the active one.
        self._stream = getattr(config, "altup_active_idx", ...)
        self._vectors = SlotVectors(len(terms), len(blocks), config.hidden_size, model.device)
        self._vectors.join(range(len(terms)), terms)
        self.lengths = np.array(lengths)  # of the rows, once the pass that runs next is done
        steered = {block for own in terms for term in own for block in term.directions}
        self._handles = [blocks[number].register_forward_hook(partial(self._hook, number)) for number in steered]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, block: int, module: Any, inputs: Any, output: Any) -> None:
        # [rows, tokens, H], padded on the left; or [rows, tokens, streams, H] with hyper-connections
        states = (output[0] if isinstance(output, tuple) else output)[self._stream]
        (rows, tokens), streams = states.shape[:2], states.shape[2:-1].numel()
        positions = upload((self.lengths[:, None] + np.arange(-tokens, 0)).repeat(streams), states.device)
        steering = self._vectors.steering(np.arange(rows).repeat(tokens * streams))
        assert steering
        states.copy_(shifted(states.flatten(0, -2), steering.shift(block, positions)).view(states.shape))
