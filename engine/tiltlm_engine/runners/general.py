"""The general runner: any other model, through transformers' `generate`, one batch at a time."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.models.steering import SlotVectors, VectorTerm
from tiltlm_engine.requests.batch import Batch
from tiltlm_engine.requests.checkpoint import RULES
from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.prompt_scores import PromptScores
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.runners.stepwise import NEUTRAL_SETTINGS, StepwiseGenerate
from tiltlm_engine.scheduler.base import Context, Schedule, Scheduler
from tiltlm_engine.scheduler.whole_batch import WholeBatchScheduler
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.layers.torch_blocks import shifted
from tiltlm_kernels.transfer import upload


class GeneralRunner:
    model = whole_step = None  # it runs no model control, and no step as a graph

    def __init__(self, model: Any, vocab: int, positions: int, memory: int) -> None:
        """`model` is the engine's own copy, and its generation settings are replaced."""
        rules = {} if model.config.is_encoder_decoder else dict.fromkeys(RULES)  # the sampler applies a causal model's
        for name, value in (NEUTRAL_SETTINGS | rules).items():
            setattr(model.generation_config, name, value)
        self._model, self._vocab, self._positions, self._memory = model, vocab, positions, memory
        self._generate: StepwiseGenerate | None = None
        self._hooks: VectorHooks | None = None
        self._places: dict[Sample, range] = {}  # in transformers' batch. A search has one for each beam from the start
        self._place_of = np.zeros(0, np.int64)  # by slot
        self._tokens = np.zeros(0, np.int64)  # by place; one that no row has idles along

    def identity(self, name: str) -> ModelIdentity | None:
        """None if the model has no blocks that a vector could steer."""
        blocks, config = blocks_of(self._model), self._model.config.get_text_config(decoder=True)
        if not (blocks and hasattr(config, "hidden_size")):
            return None
        identity = ModelIdentity.of(name, len(blocks), self._model.get_input_embeddings().weight.detach())
        return dataclasses.replace(identity, width=config.hidden_size)

    def restart(self, context: Context) -> Scheduler:
        self._stop()
        self._places, self._place_of = {}, np.zeros(context.slots.size, np.int64)
        reach = _padded_reach(self._model.config.get_text_config())
        return WholeBatchScheduler(context, self._memory, _cache_bytes_a_token(self._model), self._positions, reach)

    def run(self, schedule: Schedule, slots: Slots, newest: Tensor) -> Batch:
        rows = schedule.slots
        if self._generate is None:
            self._generate = self._start([slots.samples[slot] for slot in schedule.joined])
            scores = self._generate.step(None)
        else:
            sources = self._place_beams(slots, rows[slots.parent[rows] >= 0].tolist())
            self._tokens[self._place_of[rows]] = slots.tokens[rows, slots.length[rows] - 1]
            if self._hooks:
                self._hooks.lengths += 1
            scores = self._generate.step((self._tokens.tolist(), sources))
        own = scores[upload(self._place_of[rows], scores.device), : self._vocab]
        logits = Logits(F.pad(own, (0, logit_width(self._vocab) - self._vocab), value=-math.inf))
        return Batch(rows, upload(rows, scores.device), logits)

    def release(self, sample: Sample) -> None:
        del self._places[sample]
        if not self._places:
            self._stop()

    def _stop(self) -> None:
        if self._generate:
            self._generate.close()
        if self._hooks:
            self._hooks.close()
        self._generate = self._hooks = None

    def _place_beams(self, slots: Slots, branched: list[int]) -> list[int]:
        """For each place, the one whose past it takes over."""
        sources = list(range(len(self._tokens)))
        self._place_of[branched] = -1
        for slot in branched:
            sample = slots.samples[slot]
            self._place_of[slot] = place = min(
                set(self._places[sample]).difference(self._place_of[sample.slots].tolist())
            )
            sources[place] = int(self._place_of[slots.parent[slot]])
        return sources

    def _start(self, samples: list[Sample]) -> StepwiseGenerate:
        prompts, device = list[list[int]](), self._model.device
        for sample in samples:
            if (scores := sample.prepared.scores) and scores.missing:
                ids = upload(sample.prepared.prompt_ids, device)
                _score_prompt(self._model, ids, sample.prepared.vectors, scores, self._vocab)
            self._places[sample] = range(len(prompts), len(prompts) + sample.prepared.request.num_beams)
            self._place_of[sample.slots[0]] = len(prompts)
            prompts += [sample.prepared.given_ids] * sample.prepared.request.num_beams
        self._tokens = np.zeros(len(prompts), np.int64)
        owners = [sample.prepared for sample in samples for _ in self._places[sample]]
        if any(own.vectors for own in owners):
            self._hooks = VectorHooks(self._model, [x.vectors for x in owners], [len(x.prompt_ids) for x in owners])
        side = "right" if self._model.config.is_encoder_decoder else "left"
        rows, pad = list(map(torch.tensor, prompts)), self._model.generation_config.pad_token_id
        pad = pad if pad in range(self._vocab) else 0
        ids = pad_sequence(rows, True, pad, side).to(device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side).to(device)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        if self._model.config.is_encoder_decoder:
            inputs["encoder_outputs"] = self._encoded(ids, mask)
        return StepwiseGenerate(self._model, inputs, max(sample.prepared.request.max_tokens for sample in samples))

    def _encoded(self, ids: Tensor, mask: Tensor) -> Any:
        """Each prompt is encoded once, however many rows and requests have it."""
        from transformers.modeling_outputs import BaseModelOutput

        distinct, places = torch.stack([ids, mask], 1).unique(dim=0, return_inverse=True)
        own_ids, own_mask = (part.contiguous() for part in distinct.unbind(1))
        return BaseModelOutput(self._model.get_encoder()(input_ids=own_ids, attention_mask=own_mask)[0][places])


def _cache_bytes_a_token(model: Any) -> int:
    """An estimate from the configuration, as if every layer attended to every token."""
    config, hidden, total = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1], 0
    for layer in _layer_configs(config):
        heads = getattr(layer, "num_attention_heads", None) or 1
        head_dim = getattr(layer, "head_dim", None) or hidden // heads
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim * model.dtype.itemsize
    return total


def _padded_reach(config: Any) -> int:
    """The length up to which a row's padding cannot change its text."""
    if not any(getattr(layer, "num_attention_heads", None) for layer in _layer_configs(config)):
        return 0  # a model with no attention may take padding into its state, whatever the mask says
    rotations = getattr(config, "rope_parameters", None) or {}
    kinds = [own for own in (rotations, *rotations.values()) if isinstance(own, dict)]
    # This kind changes its frequencies for the whole batch, once the longest row is past the original length.
    return min(
        [own["original_max_position_embeddings"] for own in kinds if own.get("rope_type") == "longrope"], default=NEVER
    )


def _layer_configs(config: Any) -> Sequence[Any]:
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config
    return [config] * getattr(config, "num_hidden_layers", 1)


def _score_prompt(model: Any, ids: Tensor, vectors: Sequence[VectorTerm], scores: PromptScores, vocab: int) -> None:
    """A block of positions at a time, since all logits at once may not fit.

    A model may scale or cap what its head gives. So each block goes through it, in place of a lone token's state.
    """
    head, seen = model.get_output_embeddings(), list[Tensor]()

    def keep(_module: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.append(inputs[0][0])
        return inputs[0][:, :1]

    def logits(states: Tensor) -> Tensor:
        with head.register_forward_pre_hook(lambda *_: states[None]):
            return model(input_ids=ids[None, :1], use_cache=False).logits[0, :, :vocab]

    steering = closing(VectorHooks(model, [vectors], [len(ids)])) if vectors else nullcontext()
    with steering, head.register_forward_pre_hook(keep):
        model(input_ids=ids[None], attention_mask=ids.new_ones(1, len(ids)), use_cache=False)
    scores.add(0, seen[0], logits)


def blocks_of(model: Any) -> Sequence[torch.nn.Module]:
    """The decoder's. transformers gives them no one name, but they are its largest list of modules."""
    has_encoder = model.config.is_encoder_decoder or model.config.get_text_config() is not model.config
    decoder = model.get_decoder() if has_encoder else model
    lists = [module for module in decoder.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(lists, key=lambda own: sum(x.numel() for x in own.parameters()), default=[]))


class VectorHooks:
    """A forward hook on each steered block, for as long as one batch runs."""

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
