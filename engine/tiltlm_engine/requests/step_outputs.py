"""What the parts of a step hand on: from the runner to the sampler, and from the sampler to the output processor."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import ControlBatch
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.outputs import TokenLogprobs
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_kernels import BiasRows

Failures = dict[PreparedRequest, RequestError]


@dataclass
class ModelOutput:
    """The sequences that are ready to be sampled, sorted by sampling group."""

    slots: np.ndarray
    slot_indices: Tensor  # `slots`, on the device
    logits: Logits
    controls: dict[int, ControlBatch] = field(default_factory=dict)  # by group


@dataclass
class GroupLogits:
    """One sampling group's logits, after the logits processors."""

    control: ControlBatch | None
    raw_logits: Tensor  # before any processor, if a request asks for its lift
    logits: Tensor
    extra_logits: Tensor | None  # the control's second set, such as PPLM's steered logits, processed alike
    bias: BiasRows


@dataclass
class SamplerOutput:
    slots: np.ndarray
    token_ids: np.ndarray  # -1 where no score was finite
    logprobs: dict[int, TokenLogprobs]  # by slot, for the requests that ask
    candidates: dict[int, list[TokenLogprobs]]  # by slot, best first, for beams, which are ranked and not sampled
    failures: Failures
    readings: np.ndarray | None = None  # by slot, as in `Conditions`, if any sequence has a probe


@dataclass
class AsyncOutput:
    """Sampled tokens that may still be on the device."""

    slots: np.ndarray
    wait: Callable[[], SamplerOutput]  # it leaves out the slots that have been removed meanwhile
    blocks_next_step: bool  # the host needs the tokens to prepare the next step
    readings: Callable[[], np.ndarray] | None = None  # awaits those of the same step

    def result(self) -> SamplerOutput:
        readings = self.readings() if self.readings else None  # they are copied last, so the host blocks only once
        output = self.wait()
        output.readings = readings
        return output


@dataclass
class GraphSampler:
    """Sampling that a CUDA graph can capture together with the forward pass."""

    key: Hashable  # equal whenever `sample` launches the same kernels on the same tensors
    slots: np.ndarray  # [B]: those that reach their last token in this step
    inputs: list[np.ndarray]  # each with a row for each of them, and zeros in padding rows
    sample: Callable[..., Tensor]  # from the logits, the slot indices and those inputs, to token ids


def group_slices(groups: np.ndarray) -> dict[int, slice]:
    """Maps each distinct value of a sorted array to the slice that it occupies."""
    values, starts = np.unique(groups, return_index=True) if groups[0] != groups[-1] else (groups[:1], np.zeros(1, int))
    return dict(zip(values.tolist(), map(slice, starts.tolist(), [*starts[1:].tolist(), len(groups)]), strict=True))
