"""Hooks that a decoding step calls on the executor of a control that reruns the model: PPLM, look-ahead, guidance."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.kv_cache.cache import KVCache
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.graphs import Graphs
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.models.steering import SteeringTable
from tiltlm_engine.outputs import TokenLogprobs
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.settings import SamplingTensors, temperature_divisor
from tiltlm_kernels.sampling.torch_scores import biased_scores, replace_nan_

Cached = TypeVar("Cached")
_groups = itertools.count(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class ControlPlan:
    """A model control resolved for one request: its executor, and what each of its sequences costs and needs."""

    executor: type["ControlExecutor"]
    control: Any = None  # its settings, for the executor
    passes: int  # through the model for each token, forward or backward
    throttle_weight: float = 0  # if its steps are slow enough to be throttled, the rows of the batch that it counts as
    scratch_kv_multiplier: int = 0  # scratch blocks that the executor gets for each of the sequence's own
    aux_prompt_ids: list[int] = field(default_factory=list)  # the prompt of an auxiliary context; see `InputBatch`
    redoes_output: bool = False  # its state depends on every earlier step, so a preempted sequence repeats them all
    extra_positions: int = 0  # that it runs past the sequence's last
    extra_positions_field: str = "horizon"  # the setting that causes those
    num_uniforms: int = 1  # independent random numbers for each token: 1 or 2
    traces: bool = False  # `amend_logprobs` adds a `Choice` to each token
    head_target: HeadTarget | None = None  # with one, the runner sums the sequence's hidden states
    sentiment: str | None = None
    warnings: tuple[str, ...] = ()


class ModelContext(NamedTuple):
    model: CausalLM
    kv_cache: KVCache
    steering: SteeringTable
    graphs: Graphs
    hidden_state_sums: Tensor  # [slots, H] float32: each sequence's final hidden states, summed from its pooling start
    eos: frozenset[int]


@dataclass
class ControlBatch:
    """The sequences of one executor that are ready to be sampled in this step."""

    executor: "ControlExecutor"
    rows: slice  # in the step's logits
    slots: np.ndarray
    slot_indices: Tensor  # `slots`, on the device
    input_ids: Tensor  # each sequence's last token
    seq_lens: np.ndarray  # with that token
    prompt_lens: np.ndarray
    pooling_starts: np.ndarray
    hidden_states: Tensor  # [B, H]: of that token
    aux_hidden_states: Tensor | None  # the same in the auxiliary contexts
    must_run: np.ndarray  # bool: its next token must take the ordinary pass, for a recurrent state or a probe
    extra_logits: Logits | None = None  # from `after_forward`
    unsteered_logits: Tensor | None = None  # if `after_forward` sets them, lifts are measured from them


class ControlSample(NamedTuple):
    token_ids: Tensor  # [B]
    scores: Callable[[Tensor], Tensor]  # for the given rows, the scores whose softmax is reported as logprobs
    candidate_ids: Tensor  # [B, any]: the tokens that it chose among, which are downloaded for `amend_logprobs`


class ControlExecutor:
    """Serves all sequences of one method. A step calls its hooks in the order in which they are defined.

    The runner calls `before_forward`, `after_forward` and `rescore`, which may run the model. The others may not.
    """

    sampling_group: ClassVar[int] = 0  # a step's sequences are sorted by it

    def __init_subclass__(cls) -> None:
        cls.sampling_group = next(_groups)  # a unique id; a step sorts its rows by it, so each executor's are adjacent

    def __init__(self, context: ModelContext) -> None:
        # `hidden_state_sums` [slots, H] has each sequence's final hidden states, summed for a classifier's mean.
        self.model, self.kv_cache, self.steering, graphs, self.hidden_state_sums, self.eos = context
        self.device, self.padding_slot = self.kv_cache.device, len(self.hidden_state_sums)  # one past the last slot
        self.pads_for_graphs = self.kv_cache.backend == "triton"  # padding its passes to a few shapes needs few graphs
        self.run = graphs.run if self.pads_for_graphs else graphs.run_eagerly
        self.plans: dict[int, Any] = {}  # each sequence's resolved control settings, by its slot in the batch
        self._settings_cache: dict[Hashable, Any] = {}

    def add(self, slot: int, plan: Any, output_ids: list[int]) -> None:
        """Starts serving a sequence. `output_ids` has the tokens that it kept from before a preemption, if any."""
        self.plans[slot], self._settings_cache = plan, {}  # the memoised settings were for the old batch

    def remove(self, slots: list[int]) -> None:  # forgets these sequences, and the memoised batch settings
        for slot in self.plans.keys() & slots:
            del self.plans[slot]
            self._settings_cache = {}

    def before_forward(self, slots: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, Tensor] | None:
        """May store some slots' K and V itself, so they skip the pass, and return them and their hidden states."""
        return None

    def after_forward(self, batch: ControlBatch, logits: Tensor) -> Logits | None:
        """May return a second set of logits, as PPLM's steered ones. They are processed alike, and go to `sample`."""
        return None

    def rescore(self, batch: ControlBatch, logits: Tensor, bias: BiasRows) -> Tensor:
        """Returns the logits to sample from, given those that the logits processors left."""
        return logits

    def sample(
        self,
        batch: ControlBatch,
        logits: Tensor,
        extra_logits: Tensor | None,  # the second set, from `after_forward`
        bias: BiasRows,
        uniforms: Tensor,  # [B, 2] random numbers; the second is for a control that draws two candidates
        params: SamplingTensors,
    ) -> ControlSample | None:
        """May sample the tokens itself. None leaves it to the usual sampler."""
        return None

    def commit(self, batch: ControlBatch, token_ids: Tensor) -> None:
        """Updates its state with the sampled tokens."""

    def amend_logprobs(self, slot: int, token: TokenLogprobs, candidate_ids: list[int]) -> TokenLogprobs:
        """Lets a subclass change what is reported of a token, given the candidates that its `sample` chose among."""
        return token

    def settings_for(self, build: Callable[[list[Any], torch.device], Cached], slots: np.ndarray) -> Cached:
        """`build(plans, device)` for these slots, memoised until a sequence is added or removed."""
        if (key := (build, slots.tobytes())) not in self._settings_cache:
            self._settings_cache[key] = build([self.plans[slot] for slot in slots.tolist()], self.device)
        return self._settings_cache[key]


def tempered_scores(logits: Tensor, bias: BiasRows, temperature: Tensor | None) -> Tensor:
    """(logits + bias) / temperature, in float32 and up to a constant in each row."""
    return apply_temperature_(biased_scores(logits, bias, torch.empty_like(logits, dtype=torch.float32)), temperature)


def apply_temperature_(scores: Tensor, temperature: Tensor | None) -> Tensor:
    """NaN becomes -inf, and each row's maximum is subtracted first, so that a tiny temperature cannot overflow."""
    scores -= replace_nan_(scores).amax(1, keepdim=True)
    return scores if temperature is None else scores.div_(temperature_divisor(temperature[:, None]))
