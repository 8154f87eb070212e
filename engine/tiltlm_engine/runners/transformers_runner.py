"""The runner for models with no native implementation: it steps transformers' `generate`, a static batch at a time."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves

from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.config import EngineConfig, cache_budget
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.models.loader.pretrained import model_positions
from tiltlm_engine.models.loader.weights import pack_linears
from tiltlm_engine.requests.generation_config import PROCESSORS
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import NEVER, PreparedRequest
from tiltlm_engine.requests.sequence import Sequence as EngineSequence
from tiltlm_engine.requests.step_outputs import GroupLogits, ModelOutput
from tiltlm_engine.runners.hooks import SteeringHooks, decoder_layers, layer_output, mean_stream
from tiltlm_engine.runners.stepwise import NEUTRAL_SETTINGS, StepwiseGenerate
from tiltlm_engine.scheduler.scheduler import Schedule
from tiltlm_engine.scheduler.static import CacheLimits
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.transfer import download, upload


class TransformersRunner:
    model = None  # it has no native model

    def __init__(self, model: Any, config: EngineConfig, vocab_size: int) -> None:
        self._original = _shallow_copy(model, config.device, config.dtype)  # never run or hooked, so safe to copy
        self._model = model = _shallow_copy(self._original, config.device, config.dtype)
        if model.config.is_encoder_decoder and config.device.type == "cpu":  # over twice as fast for BART in bfloat16
            pack_linears(model.get_decoder())
            pack_linears(model.get_output_embeddings())
            if model.dtype != torch.float32:  # torch's fused attention is slow for a single query
                model.set_attn_implementation("eager")
        processors = {} if model.config.is_encoder_decoder else dict.fromkeys(PROCESSORS)  # the sampler applies these
        for name, value in (NEUTRAL_SETTINGS | processors).items():
            setattr(model.generation_config, name, value)
        max_padded_len, self._vocab_size = _max_padded_len(model.config.get_text_config()), vocab_size
        budget = cache_budget(config)
        self.cache_limits = CacheLimits(budget, _token_bytes(model), model_positions(model), max_padded_len)
        self._generate: StepwiseGenerate | None = None
        self._hooks: SteeringHooks | None = None

    def identity(self, name: str) -> ModelIdentity | None:
        """Describes the model for checking that a steering vector fits it; None if it has no layers to steer."""
        layers, config = decoder_layers(self._model), self._model.config.get_text_config(decoder=True)
        if not (layers and hasattr(config, "hidden_size")):
            return None
        identity = ModelIdentity.from_embedding(name, len(layers), self._model.get_input_embeddings().weight.detach())
        return dataclasses.replace(identity, width=config.hidden_size)

    def frozen_copy(self) -> Any:
        """Thread-safe. A model that shares the weights, and through which autograd runs without giving them a grad."""
        with torch.inference_mode(False):
            return _copy_modules(self._original, _frozen_alias)

    def reset(self, batch: InputBatch, writes: StagedWrites) -> None:
        self.batch, self._row_of = batch, dict[int, int]()  # by slot: its row in transformers' batch
        self.remove([])  # with no rows left, this stops any running `generate`

    def add(self, slots: list[int]) -> None:
        """Starts a batch. A beam search has a row for each of its beams from the start."""
        self._sequences: list[EngineSequence] = []  # by row
        self._beam_rows: dict[int, range] = {}  # by slot: all rows of its sequence
        for slot in slots:
            request, first = self.batch.sequences[slot].request, len(self._sequences)
            self._row_of[slot], self._beam_rows[slot] = first, range(first, first + request.params.num_beams)
            self._sequences += [self.batch.sequences[slot]] * request.params.num_beams
        num_rows = len(self._sequences)
        self._token_ids, self._parent_rows = np.zeros(num_rows, np.int64), list(range(num_rows))

    def fork(self, parents: list[int], children: list[int]) -> None:
        """Each child takes a free row of its sequence, to which the next step copies its parent's cache."""
        for parent, child in zip(parents, children, strict=True):
            self._beam_rows[child] = self._beam_rows[parent]
            self._row_of[child] = row = min(set(self._beam_rows[parent]).difference(self._row_of.values()))
            self._parent_rows[row] = self._row_of[parent]

    def remove(self, slots: list[int]) -> None:
        """Forgets these slots, whose rows keep running, and stops `generate` once none is left."""
        for slot in slots:
            del self._row_of[slot]
        if not self._row_of:
            for resource in (self._generate, self._hooks):
                if resource:
                    resource.close()
            self._generate = self._hooks = None

    def execute(self, schedule: Schedule, last_token_ids: Tensor) -> ModelOutput:
        """Starts `generate`, or feeds it each row's last token, and returns the next logits."""
        slots, rows = schedule.slots, [self._row_of[slot] for slot in schedule.slots.tolist()]
        if self._generate is None:
            self._generate = self._start_generate()
            with self._reading_prompt_states():
                scores = self._generate.step(None)
        else:
            self._token_ids[rows] = self.batch.token_ids[slots, self.batch.num_tokens[slots] - 1]
            sources, self._parent_rows = self._parent_rows, list(range(len(self._parent_rows)))
            if self._hooks:
                self._hooks.seq_lens += 1
                self._hooks.table.copy_probes(sources, self._parent_rows)
            scores = self._generate.step((self._token_ids.tolist(), sources))
        logits = scores[upload(rows, scores.device), : self._vocab_size]
        padding = logit_width(self._vocab_size) - self._vocab_size
        return ModelOutput(slots, upload(slots, scores.device), Logits(F.pad(logits, (0, padding), value=-math.inf)))

    def download_readings(self) -> Callable[[], np.ndarray]:
        """The probes' readings of this step, by slot."""
        assert self._hooks
        [by_row] = download([self._hooks.table.conditions.readings])
        by_slot = np.zeros((self.batch.size, *by_row.shape[1:]), np.float32)
        by_slot[list(self._row_of)] = by_row[list(self._row_of.values())]
        return lambda: by_slot

    @contextmanager
    def _reading_prompt_states(self) -> Iterator[None]:
        """Hooks the batch's first pass, for the requests that want their prompts' hidden states."""
        wanted = [(row, x.request) for row, x in enumerate(self._sequences) if x.request.prompt_states]
        config, outputs = self._model.config.get_text_config(decoder=True), dict[int, Tensor]()

        def keep(layer: int, _module: Any, _inputs: Any, output: Any) -> None:
            outputs[layer] = mean_stream(layer_output(config, output)).clone()  # the next layer may write to it

        with ExitStack() as hooks:
            for i in {i for _, request in wanted if request.prompt_states for i in request.prompt_states.layers}:
                hooks.enter_context(decoder_layers(self._model)[i].register_forward_hook(partial(keep, i)))
            yield
        for row, request in wanted:
            if (states := request.prompt_states) and not states.is_complete:
                states.add({i: x[row, states.position - len(request.prompt_ids) :] for i, x in outputs.items()})

    def run_controls(self, output: ModelOutput) -> None:
        """Does nothing: controls that run the model themselves, such as PPLM, are refused on this runner."""

    def rescore(self, groups: list[GroupLogits]) -> None:
        """Does nothing: controls that rescore logits with passes of their own are refused on this runner."""

    def _start_generate(self) -> StepwiseGenerate:
        model, sequences, requests = self._model, self._sequences, [sequence.request for sequence in self._sequences]
        for request in dict.fromkeys(requests):
            if request.first_unread < NEVER and request.prompt_logprobs:
                _score_prompt(model, request, self._vocab_size)
        if any(sequence.phase.vectors for sequence in sequences):
            lengths = [len(x.request.prompt_ids) + x.phase.start for x in sequences]
            self._hooks = SteeringHooks(model, [sequence.phase.vectors for sequence in sequences], lengths)
            for row, sequence in enumerate(sequences):
                if sequence.phase.reads_prompt:
                    self._hooks.read_prompt(
                        model, row, sequence.request.prompt_ids + sequence.output_ids[: sequence.phase.start]
                    )
        side, pad_id = "right" if model.config.is_encoder_decoder else "left", model.generation_config.pad_token_id
        prompts = [torch.tensor(x.request.input_ids + x.output_ids[: x.phase.start]) for x in sequences]
        pad_id = pad_id if pad_id in range(self._vocab_size) else 0
        input_ids = pad_sequence(prompts, True, pad_id, side).to(model.device)
        mask = pad_sequence(list(map(torch.ones_like, prompts)), True, 0, side).to(model.device)
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": mask}
        if model.config.is_encoder_decoder:
            inputs["encoder_outputs"] = _encode_distinct(model, input_ids, mask)
        return StepwiseGenerate(model, inputs, max(x.request.params.max_tokens - x.phase.start for x in sequences))


def _shallow_copy(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A copy of the modules, in eval mode, that shares every weight that needs no cast or move."""

    def convert(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):  # buffers, such as rotary frequencies, keep their precision
            return tensor.to(device)
        cast = dtype if model.dtype != dtype and tensor.is_floating_point() else tensor.dtype
        return torch.nn.Parameter(tensor.detach().to(device, cast), requires_grad=False)

    is_placed = model.dtype == dtype and model.device == torch.empty(0, device=device).device
    return _copy_modules(model, (lambda tensor: tensor) if is_placed else convert)


def _frozen_alias(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that needs no grad, and is no inference tensor, which autograd would refuse."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):  # another library's quantised weight
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.nn.Parameter(alias, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else alias


def _copy_modules(model: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the modules, in eval mode, that holds `convert` of each tensor."""
    held = tree_leaves([vars(module) for module in model.modules()])  # also tensors in autograd, which cannot be copied
    tensors = {id(tensor): tensor for tensor in held if isinstance(tensor, Tensor)}
    weights: dict[int, Any] = {key: convert(tensor) for key, tensor in tensors.items()}
    twin = copy.deepcopy(model, weights).eval()  # `weights` now maps each module to its copy too
    for module in model.modules():  # a compiled `forward` is not copied, and would run the caller's modules
        method = getattr(module.forward, "_torchdynamo_orig_callable", None)
        if getattr(method, "__self__", None) is module:
            weights[id(module)].forward = copy.deepcopy(method, weights)
        if getattr(module, "layers_are_rescaled", None) is False:  # RWKV's first pass would divide the shared weights
            weights[id(module)].config.rescale_every = 0
    return twin


def _encode_distinct(model: Any, input_ids: Tensor, mask: Tensor) -> Any:
    """The encoder's output for each row. Equal prompts are encoded once."""
    from transformers.modeling_outputs import BaseModelOutput

    distinct, inverse = torch.stack([input_ids, mask], 1).unique(dim=0, return_inverse=True)
    input_ids, mask = (part.contiguous() for part in distinct.unbind(1))
    return BaseModelOutput(model.get_encoder()(input_ids=input_ids, attention_mask=mask)[0][inverse])


def _token_bytes(model: Any) -> int:
    """The KV cache's bytes for one token, estimated as if every layer had full attention."""
    config, hidden, total = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1], 0
    for layer in _layer_configs(config):
        heads = getattr(layer, "num_attention_heads", None) or 1
        head_dim = getattr(layer, "head_dim", None) or hidden // heads
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim * model.dtype.itemsize
    return total


def _max_padded_len(config: Any) -> int:
    """The length up to which a row's padding cannot change its text."""
    if not any(getattr(layer, "num_attention_heads", None) for layer in _layer_configs(config)):
        return 0  # a model with no attention may take padding into its state, whatever the mask says
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [x for x in (given, *given.values()) if isinstance(x, dict) and x.get("rope_type") == "longrope"]
    # LongRoPE switches its frequencies for the whole batch, once the longest row is past the original length.
    return min([rope["original_max_position_embeddings"] for rope in ropes], default=NEVER)


def _layer_configs(config: Any) -> Sequence[Any]:
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config
    return [config] * getattr(config, "num_hidden_layers", 1)


def _score_prompt(model: Any, request: PreparedRequest, vocab_size: int) -> None:
    """Fills `request.prompt_logprobs` a chunk of positions at a time, since all logits at once may not fit.

    A model may scale or cap its LM head's output, so each chunk is injected at the head in a one-token forward pass.
    """
    head, captured, ids = model.get_output_embeddings(), list[Tensor](), upload([request.prompt_ids], model.device)

    def capture(_module: Any, inputs: tuple[Tensor]) -> Tensor:
        captured.append(inputs[0][0])
        return inputs[0][:, :1]

    def logits_of(hidden_states: Tensor) -> Tensor:
        with head.register_forward_pre_hook(lambda *_: hidden_states[None]):
            return model(input_ids=ids[:, :1], use_cache=False).logits[0, :, :vocab_size]

    steering = closing(SteeringHooks(model, [request.vectors], [ids.shape[1]])) if request.vectors else nullcontext()
    with steering, head.register_forward_pre_hook(capture):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    assert request.prompt_logprobs
    request.prompt_logprobs.add(captured[0][request.first_unread :], logits_of)
