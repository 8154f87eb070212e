"""`Phase`: a stretch of one sequence's output, with the controls that act on it.

Most outputs have one. A chat reply has one for each region, such as its reasoning, its answer and its tool calls.
A sequence enters the next by going through the queue again, as after a preemption, so no other part knows of regions.
"""

import math
import struct
from dataclasses import dataclass
from functools import cached_property

from tiltlm_engine.chat.reply_parser import Region
from tiltlm_engine.controls.base import Matcher
from tiltlm_engine.controls.bias import BiasState
from tiltlm_engine.controls.builtin import StepControl
from tiltlm_engine.controls.executor import ControlPlan
from tiltlm_engine.models.steering import VectorTerm


@dataclass(frozen=True, eq=False)
class Phase:
    region: Region
    start: int  # the output tokens before it. To its controls they are part of the prompt
    top_k: int
    bias: BiasState  # each sequence starts from this, and from copies of the matchers
    matchers: list[Matcher]
    step_controls: list[StepControl]
    vectors: list[VectorTerm]
    plan: ControlPlan | None
    pooling_start: int  # the first position in a classifier head's mean
    # Its constraint redraws a token that was no marker. The same random number would skew that draw.
    needs_new_uniforms: bool = False

    @property
    def aux_prompt_ids(self) -> list[int]:
        return self.plan.aux_prompt_ids if self.plan else []  # guidance's negative prompt

    @property
    def kv_multiplier(self) -> int:
        return 1 + self.plan.scratch_kv_multiplier if self.plan else 1  # its KV blocks over a plain sequence's

    @property
    def extra_keys(self) -> list[tuple[int, bytes]]:
        """For prefix hashes: each steering vector, with the first position whose K and V it changes."""
        keys = []
        for term in (x for x in self.vectors if x.directions):
            probe = term.probe
            condition = probe.key + repr((probe.pool, probe.above, probe.below, probe.first)).encode() if probe else b""
            keys.append((term.start, term.key + struct.pack("dqd", term.strength, term.start, term.end) + condition))
        return keys

    @cached_property
    def first_read(self) -> float:
        """The first position that a probe needs, which must run even if it is cached. It is infinite with no probe."""
        return min((term.first_read for term in self.vectors), default=math.inf)

    @cached_property
    def reads_prompt(self) -> bool:
        """Whether a probe reads earlier tokens than the one that it first judges, which must then run after them."""
        return any(term.probe and term.first_read < term.probe.first for term in self.vectors)

    @cached_property
    def can_speculate(self) -> bool:
        """Whether several of its tokens may run in one pass. A probe's state goes from each token to the next, unless
        it is only a vector's condition on the prompt."""
        probed = [(term, term.probe) for term in self.vectors if term.probe]
        return not self.plan and all(x.directions and y.pool == "prompt" and not y.head_target for x, y in probed)

    @property
    def redoes_output(self) -> bool:
        """Whether its state depends on every earlier step, so that a preempted sequence repeats them all."""
        return bool(self.plan and self.plan.redoes_output) or self.first_read < math.inf
