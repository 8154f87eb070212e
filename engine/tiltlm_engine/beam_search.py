"""Beam search, as a policy that tells the core which slots to fork. It ranks and stops as transformers does."""

from dataclasses import dataclass, field, replace

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.chat.reply_parser import ReplyParser
from tiltlm_engine.outputs import Chunk, Counters, TokenLogprobs
from tiltlm_engine.requests.chat_sequence import new_sequence
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sequence import Sequence
from tiltlm_engine.requests.step_outputs import SamplerOutput
from tiltlm_engine.text.detokenizer import Detokenizer

Branches = dict[Sequence, list[tuple[int, int]]]  # a sequence's next slots, each as its parent slot and its next token
History = tuple[TokenLogprobs, "History"] | None  # a linked list, newest first, so that a fork copies nothing


@dataclass(frozen=True)
class Beam:
    history: History
    logprob: float
    detokenizer: Detokenizer | ReplyParser | None  # only to detect stop strings
    hypotheses: list[tuple[float, History]] = field(default_factory=list)  # its search's finished beams, best first


class BeamSearch:
    def __init__(self, batch: InputBatch, counters: Counters) -> None:
        self._batch, self._counters = batch, counters
        self._beams: dict[Sequence, list[Beam]] = {}  # each running search's live beams, in the order of its slots

    def advance(self, output: SamplerOutput, finished: list[Sequence]) -> Branches:
        """Extends each search by a token, and returns the forks to make. Ended searches are added to `finished`."""
        branches, previous, self._beams = {}, self._beams, {}
        for sequence in dict.fromkeys(map(self._batch.sequences.__getitem__, output.candidates)):
            request, length = sequence.request, self._batch.num_output_tokens(sequence.slots[0]) + 1
            if not request.uses_beams or request in output.failures:
                continue
            detokenizer = request.new_detokenizer() if length == 1 and request.params.stop else None
            beams = [Beam(None, 0.0, detokenizer)] if length == 1 else previous[sequence]
            if moves := self._extend(sequence, beams, output.candidates, int(length)):
                branches[sequence] = moves
                continue
            # With unique first tokens there is one search for each output.
            best = beams[0].hypotheses[: 1 if request.params.unique_first_token else request.params.n]
            sequence.hypotheses = [_last_chunk(request, *hypothesis) for hypothesis in best]
            finished.append(sequence)
            if not any(other.is_unfinished for other in request.sequences):
                self._deliver(request, output)
        return branches

    def _extend(
        self, sequence: Sequence, beams: list[Beam], candidates: dict[int, list[TokenLogprobs]], length: int
    ) -> list[tuple[int, int]]:
        """Returns the parent slot and the token of each next beam, or nothing if the search is done."""
        request, params, generation = sequence.request, sequence.request.params, sequence.request.generation
        penalty = generation.length_penalty if params.length_penalty is None else params.length_penalty
        pairs, hypotheses = zip(sequence.slots, beams, strict=True), beams[0].hypotheses
        ranked = [(beam.logprob + x.logprob, slot, beam, x) for slot, beam in pairs for x in candidates[slot]]
        ranked.sort(key=lambda candidate: -candidate[0])
        self._beams[sequence], moves = (children := list[Beam]()), list[tuple[int, int]]()
        for rank, (logprob, slot, parent, token) in enumerate(ranked[: request.num_beam_candidates]):
            if len(moves) == params.num_beams:
                break
            stops = length == params.max_tokens or token.token_id in request.stop_token_ids
            if (detokenizer := parent.detokenizer and parent.detokenizer.copy()) and not stops:
                detokenizer.push(token.token_id)
                stops = detokenizer.stopped
            if not stops:
                children.append(Beam((token, parent.history), logprob, detokenizer, hypotheses))
                moves.append((slot, token.token_id))
            elif rank < params.num_beams:
                hypotheses.append((logprob / length**penalty, (token, parent.history)))
        hypotheses[:] = sorted(hypotheses, key=lambda hypothesis: -hypothesis[0])[: params.num_beams]
        if moves and len(hypotheses) == params.num_beams:
            best_length = params.max_tokens if generation.early_stopping == "never" and penalty > 0 else length
            if generation.early_stopping is True or children[0].logprob / best_length**penalty <= hypotheses[-1][0]:
                return []
        return moves

    def _deliver(self, request: PreparedRequest, output: SamplerOutput) -> None:
        """Finishes the request with its searches' hypotheses, best first, or fails it if there are too few."""
        found = [(x, x.completion) for search in request.sequences for x in search.hypotheses or () if x.completion]
        found.sort(key=lambda pair: -(pair[1].score or 0))
        if not found:
            message = "no token can be taken: every score is NaN or -inf"
            output.failures[request] = RequestError(None, message, "no_finite_score")
        elif len(found) < (n := request.params.n):
            message = f"n is {n}, but the controls leave only {len(found)} different outputs"
            output.failures[request] = RequestError("n", message)
        else:
            request.finish([replace(x, index=i, completion=replace(y, index=i)) for i, (x, y) in enumerate(found)])
            self._counters.generated_tokens += sum(len(chunk.token_ids) for chunk, _ in found)


def _last_chunk(request: PreparedRequest, score: float, history: History) -> Chunk:
    """Builds the final output chunk of a finished beam from `history`, a linked list of its tokens, newest first."""
    sequence = new_sequence(replace(request, streams=False), 0)
    while history:
        token, history = history
        sequence.logprobs.append(token)
    sequence.logprobs.reverse()
    for token in sequence.logprobs:
        (sequence.append if request.params.stop else sequence.output_ids.append)(token.token_id)
    return sequence.last_chunk(score=score)
