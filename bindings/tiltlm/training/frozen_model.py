"""The passes over whole texts that training needs of a model, on the fast path or through transformers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm.engine import Engine, core_of
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.steering import Steering
from tiltlm_engine.runners.hooks import decoder_layers, residual_stream
from tiltlm_engine.runners.transformers_runner import TransformersRunner
from tiltlm_kernels.transfer import upload


class TokenisedText(NamedTuple):
    ids: tuple[int, ...]
    prompt_len: int  # these ids are not predicted. A vector acts from the last of them on, as in a request
    encoder_ids: tuple[int, ...] = ()  # the input of an encoder-decoder, whose decoder reads `ids`

    @property
    def num_predicted(self) -> int:
        return len(self.ids) - self.prompt_len


class FrozenModel(Protocol):
    """Texts are teacher-forced, and text i is steered by row `rows[i]` of `table` [vectors, layers, H]."""

    device: torch.device

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """Returns each text's unsteered input to the LM head, [tokens, H]."""

    def logits(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> Tensor:
        """Returns float32 [predicted tokens, vocabulary]. Each row may be shifted by a constant."""

    def gradient(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean cross-entropy's gradient for `table`, and each layer's median output norm."""


def frozen_model(engine: Engine) -> FrozenModel:
    """Returns the engine's model for one thread to train on, while others may generate."""
    core = core_of(engine)
    if isinstance(core.runner, TransformersRunner):
        return TransformersModel(core.runner.frozen_copy(), core.vocabulary.size, core.generation.decoder_start)
    return NativeModel(core.runner.model)


class NativeModel:
    """Packs the texts with no padding, and takes gradients with the layers' hand-written backward passes."""

    def __init__(self, model: CausalLM) -> None:
        self._model, self.device = model, model.embed_tokens.device

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        return self._model.forward(ForwardBatch.without_cache(list(texts), self.device)).split(list(map(len, texts)))

    def logits(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> Tensor:
        lm_head = self._model.lm_head
        return lm_head(self._model.forward(self._batch(texts, rows, table))).values[:, : lm_head.vocab_size].float()

    def gradient(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> tuple[Tensor, Tensor]:
        model, batch = self._model, self._batch(texts, rows, table)
        steered, grad, norms = batch.logits_indices, torch.zeros_like(table), table.new_zeros(table.shape[1])
        one_hot = torch.eye(len(table), device=self.device)[upload(rows, self.device)[batch.slots[steered]]].T

        def record(layer: int, output: Tensor, output_grad: Tensor) -> None:
            grad[:, layer] = one_hot @ output_grad[steered]
            norms[layer] = _median_norm(output[steered])

        hidden_states, backward = model.vjp(batch, model.embed(batch.input_ids), hook=record)
        logits = model.lm_head(hidden_states[steered]).values.float()
        states_grad = torch.zeros_like(hidden_states, dtype=torch.float32)
        logits_grad = logits.softmax(1)
        logits_grad[torch.arange(len(logits), device=self.device), _targets(texts, self.device)] -= 1
        states_grad[steered] = model.lm_head.backward(logits_grad.div_(len(logits)), logits)
        backward(states_grad)
        return grad, norms

    def _batch(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> ForwardBatch:
        """Returns a batch whose `logits_indices` are the steered tokens, each of which predicts the next."""
        # Each text's steering: (table row, strength, first steered position, whether to ablate rather than add).
        host_terms = [[(row, 1, text.prompt_len - 1, 0)] for row, text in zip(rows, texts, strict=True)]
        terms = upload(host_terms, self.device, torch.float32)
        batch = ForwardBatch.without_cache([text.ids[:-1] for text in texts], self.device, Steering(table, terms, 1))
        batch.logits_indices = (batch.positions >= terms[batch.slots, 0, 2]).nonzero()[:, 0]
        return batch


class TransformersModel:
    """Steers with forward hooks, and takes gradients with autograd. No other thread may run its `model`."""

    def __init__(self, model: Any, vocab_size: int, decoder_start: int | None) -> None:
        self._model, self.device, self._vocab_size, self._decoder_start = model, model.device, vocab_size, decoder_start

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """An encoder-decoder reads the text on both sides, as it does in transformers' sequence classifiers."""
        captured, start = [], self._decoder_start

        def capture(_module: Any, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:, :1]  # the logits are not needed

        with self._model.get_output_embeddings().register_forward_pre_hook(capture):
            self._forward(texts if start is None else [(start, *x[:-1]) for x in texts], texts)
        if not captured:
            raise TiltError("this model never calls its LM head as a module, so its final hidden states cannot be read")
        return [states[: len(text)] for states, text in zip(captured[0], texts, strict=True)]

    def logits(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> Tensor:
        return self._steered_logits(texts, rows, table, lambda layer, output: None)

    def gradient(self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor) -> tuple[Tensor, Tensor]:
        norms = table.new_zeros(table.shape[1])

        def record(layer: int, output: Tensor) -> None:
            norms[layer] = _median_norm(output)

        with torch.enable_grad():
            logits = self._steered_logits(texts, rows, table := table.detach().requires_grad_(), record)
            loss = F.cross_entropy(logits, _targets(texts, self.device), reduction="sum")  # a mean underflows float16
            try:
                [grad] = torch.autograd.grad(loss, table)
            except RuntimeError as error:  # such as from a layer that another library has quantised
                raise TiltError(f"cannot train a vector, since the model's backward pass failed: {error}") from error
        return grad / len(logits), norms

    def _steered_logits(
        self, texts: Sequence[TokenisedText], rows: list[int], table: Tensor, record: Callable[[int, Tensor], object]
    ) -> Tensor:
        """`record` gets each layer's index, and its steered output at the tokens that predict."""
        predicts = self._pad([[i >= text.prompt_len for i in range(1, len(text.ids))] for text in texts])
        directions = table[rows].unbind(1)  # by layer: [texts, H]
        config = self._model.config.get_text_config(decoder=True)

        def steer(layer: int, _module: Any, _inputs: Any, output: Any) -> Any:
            is_sequence = isinstance(output, tuple | list)
            steered = (output[0] if is_sequence else output).clone()  # the backward pass may need the original
            states = residual_stream(config, steered)
            shift = predicts[:, :, None] * directions[layer][:, None]
            states += shift if states.ndim == 3 else shift[:, :, None]
            record(layer, states.detach()[predicts])
            return type(output)((steered, *output[1:])) if is_sequence else steered

        with ExitStack() as hooks:
            for i, layer in enumerate(decoder_layers(self._model)):
                hooks.enter_context(layer.register_forward_hook(partial(steer, i)))
            logits = self._forward([text.ids[:-1] for text in texts], [text.encoder_ids for text in texts])
        return logits[predicts][:, : self._vocab_size].float()

    def _forward(self, texts: Sequence[Sequence[int]], encoder_texts: Sequence[Sequence[int]]) -> Tensor:
        """Returns the logits. Padding follows each text, where it needs no mask, which recurrent layers may ignore."""
        ids = self._pad(texts)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self._model.config.is_encoder_decoder:
            mask = self._pad([[1] * len(text) for text in encoder_texts])
            inputs = {"input_ids": self._pad(encoder_texts), "attention_mask": mask, "decoder_input_ids": ids}
        return self._model(**inputs, use_cache=False).logits

    def _pad(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(self.device)


def _targets(texts: Sequence[TokenisedText], device: torch.device) -> Tensor:
    return upload([token for text in texts for token in text.ids[text.prompt_len :]], device)


def _median_norm(hidden_states: Tensor) -> Tensor:
    return hidden_states.float().norm(dim=-1).quantile(0.5)
