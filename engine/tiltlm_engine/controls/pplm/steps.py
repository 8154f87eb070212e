"""One token's PPLM work: move the steered caches down the gradient, and run the token on them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tiltlm_engine.controls.pplm.caches import Group
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses
from tiltlm_engine.controls.pplm.rows import Member
from tiltlm_engine.controls.pplm.update import Update
from tiltlm_engine.kv_cache.pages import PagedCache, length_class
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.gradients import traced_states
from tiltlm_engine.models.output_head import Logits, OutputHead
from tiltlm_engine.models.working_attention import WorkingAttention
from tiltlm_engine.runners.graphs import GraphInput, Graphs
from tiltlm_kernels.transfer import upload


@dataclass(frozen=True)
class _Pass(GraphInput):
    inputs: Tensor  # [R, H]: the newest tokens, embedded
    attention: WorkingAttention


@dataclass(frozen=True)
class _Iteration(_Pass):
    losses: Losses
    head_loss: HeadLoss | None


class Steering:
    def __init__(self, decoder: Decoder, output: OutputHead, cache: PagedCache, graphs: Graphs, backend: str) -> None:
        self._decoder, self._output, self._cache, self._graphs, self._backend = decoder, output, cache, graphs, backend

    def step(self, members: Sequence[Member], clean: Tensor) -> Logits:
        """The steered logits of rows whose newest token has just run on the clean cache and given `clean`."""
        ordered = sorted(members, key=lambda member: (_kind(member), -member.iterations))
        groups = [Group(self._cache, list(x), self._graphs.enabled) for _, x in itertools.groupby(ordered, _kind)]
        places = {member: at for at, member in enumerate(members)}
        # Rows leave as their iterations run out. Those that stay are always the first of their group.
        for done, until in itertools.pairwise(sorted({0, *(member.iterations for member in members)})):
            staying = [(group, sum(member.iterations >= until for member in group.members)) for group in groups]
            rows = upload([places[x] for group, count in staying for x in group.members[:count]], clean.device)
            self._descend([entry for entry in staying if entry[1]], clean.index_select(0, rows), until - done)

        seated = [member for group in groups for member in group.members]
        last = _Pass(
            self._embedded(seated), WorkingAttention([group.steered for group in groups], self._decoder.windows)
        )
        [states] = self._graphs.run("PPLM's last pass", self._run, last)
        for group in groups:
            group.store()
        seats = {member: at for at, member in enumerate(seated)}
        return self._output(states[upload([seats[member] for member in members], states.device)])

    def _descend(self, groups: list[tuple[Group, int]], clean: Tensor, iterations: int) -> None:
        windows, head_loss = self._decoder.windows, None
        members = [member for group, count in groups for member in group.members[:count]]
        updates = [
            Update(group.members[:count], group.steered.entries.shape[4], group.norms[:count], self._backend)
            for group, count in groups
        ]
        attention = WorkingAttention([group.steered.first(count) for group, count in groups], windows, updates)
        if ahead := [group.clean.first(count) for group, count in groups if group.clean]:
            head_loss = HeadLoss([member for member in members if member.horizon], WorkingAttention(ahead, windows))
        iteration = _Iteration(
            self._embedded(members), attention, Losses(members, clean, self._output.vocab), head_loss
        )
        norms = self._graphs.run("PPLM's iteration", self._iterate, iteration, iterations)
        for update, own in zip(updates, norms, strict=True):
            update.norms.copy_(own)

    def _iterate(self, iteration: _Iteration) -> list[Tensor]:
        """Nothing in here passes between host and device."""
        states, back = traced_states(self._decoder, iteration.inputs, iteration.attention)
        logprobs = self._output(states).values.float().log_softmax(1)
        shares, judged = logprobs.exp(), None
        if head := iteration.head_loss:
            judged = head.gradient(self._decoder, self._embedding, shares[: head.rows], states[: head.rows])
        back(self._output.back(iteration.losses.gradient(logprobs, shares, judged)))
        return [update.norms for update in iteration.attention.updates]

    def _run(self, last: _Pass) -> list[Tensor]:
        return [self._decoder.embedded_states(last.inputs, last.attention, slice(None))]

    def _embedded(self, members: Sequence[Member]) -> Tensor:
        embedding = self._decoder.embedding
        return embedding[upload([member.row.tokens[-1] for member in members], embedding.device)]

    @cached_property
    def _embedding(self) -> OutputHead:
        """The input embedding as a product in both directions, for the soft token."""
        return (
            self._output if self._decoder.tied else OutputHead(self._decoder.embedding, self._output.vocab, kept=True)
        )


def _kind(member: Member) -> tuple[int, int]:
    """Rows that look ahead for a head sort first."""
    return -member.horizon, length_class(member.length)
