"""Applies bias controls, which add a per-token bias to the logits, inside transformers, vLLM or SGLang."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import check
from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.controls.base import ModelControl, VectorControl
from tiltlm_engine.controls.bias import BiasCache, BiasState
from tiltlm_engine.controls.builtin import BiasControl, Scope
from tiltlm_engine.requests.request import Controls
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.bias import num_mask_words
from tiltlm_kernels.sampling.torch_scores import biased_scores
from tiltlm_kernels.transfer import upload


def parse_bias_controls(value: Any) -> list[BiasControl]:
    """Validates `value` as a list of controls, and rejects any that is not a bias control."""
    controls = check("controls", value, Controls)
    for control in controls:
        if not isinstance(control, BiasControl):
            need = "the KV cache" if isinstance(control, ModelControl) else "the hidden states"
            runs_in_model = isinstance(control, ModelControl | VectorControl)
            cause = f"needs {need}, which a logits processor cannot reach" if runs_in_model else "is not a bias control"
            advice = "use `tiltlm serve`, or Engine.from_model in Python"
            raise RequestError("controls", f"{type(control).__name__} {cause}; {advice}")
    return list(controls)


class LogitsBiaser:
    def __init__(self, tokenizer: Any, allow_paths: bool) -> None:
        """Sets up what all sequences share: the vocabulary, assets such as corpora, and cached bias vectors."""
        self.vocabulary = Vocabulary(tokenizer)
        self.assets = Assets(self.vocabulary, allow_paths)
        self._special_ids = frozenset(tokenizer.all_special_ids)
        self._bias_cache = BiasCache()
        self._tables: dict[torch.device, SharedTable] = {}  # the bias vectors uploaded to each device

    def start(
        self, controls: Sequence[BiasControl], prompt: Sequence[int], chat: bool | None = None, text: str | None = None
    ) -> BiasState:
        """Returns a new sequence's bias state. Controls that read the prompt get `text`, or else its decoded ids."""
        ids = list(itertools.dropwhile(self._special_ids.__contains__, prompt))  # padding and BOS
        reads_prompt = any(control.reads_prompt for control in controls)
        if reads_prompt and not (text := text or self.vocabulary.decode(ids)):
            raise RequestError("corpus", "the prompt has no text to count; an encoder's must be given as `prompts`")
        if chat is None:
            chat = not self._special_ids.isdisjoint(ids)  # a chat template's special tokens
        terms = self._bias_cache.terms(controls, Scope(self.vocabulary, self.assets, text), chat)
        used_ids = () if chat or reads_prompt else ids  # a control that boosts a word only once skips these words
        return BiasState(terms, self.vocabulary, used_ids)

    def add_(self, logits: Tensor, states: dict[int, BiasState]) -> Tensor:
        """Adds each state's bias to its row of `logits`, in place."""
        if not states:
            return logits
        device, size = logits.device, min(logits.shape[1], self.vocabulary.size)
        if device not in self._tables:
            self._tables[device] = SharedTable((16, logit_width(self.vocabulary.size)), device)
        with torch.inference_mode():  # host engines differ in this mode, and the table outlives the call
            bias = upload_bias_rows(self._tables[device], list(states.values()))
        bias = replace(bias, table=bias.table[:, :size])
        rows = upload(list(states), device)
        selected = logits[rows, :size]
        biased = biased_scores(selected, bias, torch.empty_like(selected, dtype=torch.float32))
        logits[rows, :size] = biased.to(logits.dtype)
        return logits


def upload_bias_rows(table: SharedTable, states: Sequence[BiasState]) -> BiasRows:
    """Packs the sequences' biases into device tensors for the kernel, valid until the next call with this table.

    A sequence's bias is a sum of terms, each a scale times a vector over the vocabulary that is stored in `table`.
    A `once` term does not boost words that are already used, and some terms skip the first output token.
    """
    owner = 0  # the table counts references to its rows by owner, and one owner serves the whole batch
    table.remove([owner])  # releases the last call's rows
    shape = len(states), max(len(state.terms) for state in states)
    rows, scale, once = np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(shape, bool)
    used = np.zeros((len(states), num_mask_words(table.values.shape[1])), np.int32)
    for b, state in enumerate(states):
        for i, term in enumerate(state.terms):
            rows[b, i], scale[b, i], once[b, i] = table.add(owner, term.row, term.row.write), term.scale, term.once
            scale[b, i] *= 0 if term.skips_first_token and state.is_first_token else state.factor(i)  # its decay
        if state.used_words:
            used[b] = state.used_words.mask
    return BiasRows(table.values, *(upload(part, table.values.device) for part in (rows, scale, once, used)))
