"""Forward hooks that steer and read the decoder layers of a transformers model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.models.steering import SteeringTable, VectorTerm
from tiltlm_kernels.layers.torch_ops import apply_steering, read_probes
from tiltlm_kernels.transfer import upload


def decoder_layers(model: Any) -> Sequence[torch.nn.Module]:
    """Finds the decoder's layers as its largest `ModuleList`, since transformers has no one name for them."""
    has_encoder = model.config.is_encoder_decoder or model.config.get_text_config() is not model.config
    decoder = model.get_decoder() if has_encoder else model
    lists = [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda modules: sum(x.numel() for x in modules.parameters()), default=[]))


def residual_stream(text_config: Any, layer_output: Tensor) -> Tensor:
    """The view of a layer's output that is steered: [rows, tokens, H], or [rows, tokens, hyper-connections, H]."""
    # Gemma 3n stacks its AltUp streams in front, and attention and the MLP read only the active one.
    return layer_output[getattr(text_config, "altup_active_idx", ...)]


def layer_output(text_config: Any, output: Any) -> Tensor:
    """The `residual_stream` in what a layer returns."""
    return residual_stream(text_config, output[0] if isinstance(output, tuple | list) else output)


def mean_stream(states: Tensor) -> Tensor:
    """What is read of a `residual_stream`, [rows, tokens, H]: with hyper-connections, their mean."""
    return states if states.ndim == 3 else states.mean(2)


class SteeringHooks:
    def __init__(self, model: Any, terms: Sequence[Sequence[VectorTerm]], prompt_lens: Sequence[int]) -> None:
        """Hooks the decoder layers for one batch, so their outputs get each row's vectors and probes, `terms`."""
        layers, self._config = decoder_layers(model), model.config.get_text_config(decoder=True)
        self.table = SteeringTable(len(terms), len(layers), self._config.hidden_size, model.device)
        self.table.add(list(range(len(terms))), terms)
        self.seq_lens = np.array(prompt_lens)  # including the tokens of the next forward pass
        self._rows, self._read_tokens = np.arange(len(terms)), slice(-1, None)
        self._probed = {term.probe.layer for row in terms for term in row if term.probe}
        hooked = self._probed.union(*(term.directions for row in terms for term in row))
        self._handles = [layers[i].register_forward_hook(partial(self._steer, i)) for i in hooked]

    def read_prompt(self, model: Any, row: int, token_ids: list[int]) -> None:
        """Lets a row's probes read its prompt but for the last token, since the batch's passes read only that."""
        seq_lens, rows, ids = self.seq_lens, self._rows, upload([token_ids[:-1]], model.device)
        self.seq_lens, self._rows, self._read_tokens = seq_lens[[row]] - 1, rows[[row]], slice(None)
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1]):  # no logits
            model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        self.seq_lens, self._rows, self._read_tokens = seq_lens, rows, slice(-1, None)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _steer(self, layer: int, module: Any, inputs: Any, output: Any) -> None:
        """Takes the probes' readings of a layer's output, and applies the vectors in place. Rows are left-padded."""
        states, steering = layer_output(self._config, output), self.table.active
        assert steering
        positions = self.seq_lens[:, None] + np.arange(-states.shape[1], 0)

        def arguments(positions: np.ndarray, streams: int) -> Any:
            slots = upload(self._rows.repeat(positions.shape[1] * streams), states.device)
            return steering.for_layer(layer, slots, upload(positions.repeat(streams), states.device), reads=True)

        if layer in self._probed:
            read = mean_stream(states)[:, self._read_tokens]
            read_probes(read.flatten(0, 1), arguments(positions[:, self._read_tokens], 1))
        steered = apply_steering(states.flatten(0, -2), arguments(positions, states.shape[2:-1].numel()))
        states.copy_(steered.view(states.shape))
