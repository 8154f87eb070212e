"""One token's PPLM work: move the steered caches down the gradient, and run the token on them."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from tiltlm_engine.model.cache import PagedCache, length_class
from tiltlm_engine.model.decoder import Decoder
from tiltlm_engine.model.gradients import traced_states
from tiltlm_engine.model.output_head import Logits, OutputHead
from tiltlm_engine.model.probe import Probe, WorkingCache
from tiltlm_engine.pplm.caches import Group
from tiltlm_engine.pplm.losses import HeadLoss, Losses
from tiltlm_engine.pplm.member import Member
from tiltlm_engine.pplm.update import Update


class Steering:
    def __init__(self, decoder: Decoder, output: OutputHead, cache: PagedCache) -> None:
        self._decoder, self._output, self._cache = decoder, output, cache

    def step(self, members: Sequence[Member], clean: Tensor) -> Logits:
        """The steered logits of rows whose newest token has just run on the clean cache and given `clean`."""
        ordered = sorted(members, key=lambda member: (_kind(member), -member.iterations))
        groups = [Group(self._cache, list(alike)) for _, alike in itertools.groupby(ordered, _kind)]
        cleans = {group: copy for group in groups if (copy := group.clean())}
        place = {member: at for at, member in enumerate(members)}
        # Rows leave as their iterations run out. Those that stay are always the first of their group.
        for done, until in itertools.pairwise(sorted({0, *(member.iterations for member in members)})):
            staying = [(group, sum(member.iterations >= until for member in group.members)) for group in groups]
            rows = [place[member] for member in ordered if member.iterations >= until]
            self._descend([entry for entry in staying if entry[1]], cleans, clean[rows], until - done)

        probe = Probe([group.steered for group in groups], self._decoder.windows)
        states, _ = traced_states(self._decoder, self._embedded(ordered), probe)
        for group in groups:
            group.store()
        rank = {member: at for at, member in enumerate(ordered)}
        return self._output(states[[rank[member] for member in members]])

    def _descend(
        self, groups: list[tuple[Group, int]], cleans: dict[Group, WorkingCache], clean: Tensor, iterations: int
    ) -> None:
        decoder = self._decoder
        members = [member for group, count in groups for member in group.members[:count]]
        updates = [Update(group, count) for group, count in groups]
        probe = Probe([group.steered.first(count) for group, count in groups], decoder.windows, updates)
        inputs, losses, head_loss = self._embedded(members), Losses(members, clean, self._output.vocab), None
        if ahead := [cleans[group].first(count) for group, count in groups if group in cleans]:
            judged = [member for member in members if member.horizon]
            head_loss = HeadLoss(judged, decoder, self._embedding, Probe(ahead, decoder.windows))

        for _ in range(iterations):  # nothing in here reads a tensor's values on the host
            states, back = traced_states(decoder, inputs, probe)
            back(self._output.back(losses.gradient(self._output(states).values, states, head_loss)))

    def _embedded(self, members: Sequence[Member]) -> Tensor:
        return self._decoder.embedding[[member.row.tokens[-1] for member in members]]

    @cached_property
    def _embedding(self) -> OutputHead:
        """The input embedding as a product in both directions, for the soft token."""
        return (
            self._output if self._decoder.tied else OutputHead(self._decoder.embedding, self._output.vocab, kept=True)
        )


def _kind(member: Member) -> tuple[int, int]:
    """Rows that look ahead for a head sort first."""
    return -member.horizon, length_class(member.length)
