"""Beam search. It keeps, ends and ranks beams as transformers does, by log-probabilities taken after the bias."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.results import Chunk
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.sampler.logprobs import considered
from tiltlm_engine.text.stream import TextStream

# Each link is a token's report and the link before, so a child copies nothing of its parent's past.
History = tuple[Drawn, "History"] | None


@dataclass(frozen=True)
class Beam:
    history: History
    logprob: float
    text: TextStream | None  # only to find stop strings


@dataclass
class Search:
    sample: Sample
    beams: list[Beam]  # in the order of the sample's slots
    length: int = 0
    found: list[tuple[float, History]] = field(default_factory=list)  # with their scores, best first

    @classmethod
    def of(cls, sample: Sample) -> "Search":
        return cls(sample, [Beam(None, 0.0, sample.prepared.text_stream() if sample.prepared.request.stop else None)])

    def advance(self, options: Mapping[int, list[Drawn]]) -> list[tuple[int, int]]:
        """For each of the next beams, its parent's slot and its token. With none, the sample has its `found`."""
        prepared = self.sample.prepared
        request, checkpoint = prepared.request, prepared.checkpoint
        penalty = checkpoint.length_penalty if request.length_penalty is None else request.length_penalty
        self.length, width = self.length + 1, request.num_beams
        pairs = zip(self.sample.slots, self.beams, strict=True)
        ranked = [(beam.logprob + drawn.logprob, slot, beam, drawn) for slot, beam in pairs for drawn in options[slot]]
        ranked.sort(key=lambda option: -option[0])
        self.beams, moves = [], list[tuple[int, int]]()
        for rank, (total, slot, parent, drawn) in enumerate(ranked[: considered(prepared)]):
            if len(moves) == width:
                break
            ended = self.length == request.max_tokens or drawn.token in prepared.ends
            if (text := parent.text and parent.text.copy()) and not ended:
                text.push(drawn.token)
                ended = text.stopped
            if not ended:
                self.beams.append(Beam((drawn, parent.history), total, text))
                moves.append((slot, drawn.token))
            elif rank < width:
                self.found.append((total / self.length**penalty, (drawn, parent.history)))
        self.found = sorted(self.found, key=lambda found: -found[0])[:width]
        if moves and len(self.found) == width:
            hoped = request.max_tokens if checkpoint.early_stopping == "never" and penalty > 0 else self.length
            if self.beams[0].logprob / hoped**penalty <= self.found[-1][0] or checkpoint.early_stopping is True:
                moves = []
        if not moves:  # with unique first tokens there is a search for each output
            self.sample.found = [self._chunk(*x) for x in self.found[: 1 if request.unique_first_token else request.n]]
        return moves

    def _chunk(self, score: float, history: History) -> Chunk:
        ended = Sample(dataclasses.replace(self.sample.prepared, has_reader=False), 0)
        while history:
            drawn, history = history
            ended.reports.append(drawn)
        ended.reports.reverse()
        for drawn in ended.reports:
            (ended.push if ended.prepared.request.stop else ended.output.append)(drawn.token)
        return ended.last_chunk(score=score)


def search_results(searches: Sequence[Sample]) -> list[Chunk]:
    """Once all of a request's searches have ended."""
    found = [(chunk, chunk.completion) for sample in searches for chunk in sample.found or () if chunk.completion]
    found.sort(key=lambda pair: -(pair[1].score or 0))
    if not found:
        raise RequestError(None, "no token can be taken: every score is NaN or -inf", "no_finite_score")
    if len(found) < (wanted := searches[0].prepared.request.n):
        raise RequestError("n", f"n is {wanted}, but the controls leave only {len(found)} different outputs")
    return [
        dataclasses.replace(chunk, index=index, completion=dataclasses.replace(completion, index=index))
        for index, (chunk, completion) in enumerate(found)
    ]
