"""A request made ready to run: its prompt as tokens, and its controls as bias rows."""

import hashlib
import secrets
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Asked, Matcher, ModelControl, Output, VectorControl, reads_prompt, warned
from tiltlm_engine.controls.bias_rows import BiasMaker, BiasState
from tiltlm_engine.controls.builtin import BiasControl, Scope, Steer, StepControl, Valence
from tiltlm_engine.controls.constraint.control import Constraint
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.models.families import FAST_MODELS
from tiltlm_engine.models.loading import Settings
from tiltlm_engine.models.steering import VectorTerm
from tiltlm_engine.requests.chat import chat_prompt
from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.prompt_scores import PromptScores
from tiltlm_engine.requests.request import (
    OPEN_ENDED,
    Request,
    Terms,
    continues_a_turn,
    effective_top_k,
    mask_controls,
    model_controls,
    wants_bos,
    with_fallbacks,
)
from tiltlm_engine.requests.results import Chunk
from tiltlm_engine.text.stream import TextStream
from tiltlm_kernels.backends import backend_name

NEVER = 1 << 40  # a position


@dataclass(eq=False)
class PreparedRequest:
    handle: int
    request: Request
    scope: Scope
    prompt: str
    prompt_ids: list[int]  # what the output continues: for an encoder-decoder, the decoder's start
    source_ids: list[int]  # the encoder's input
    checkpoint: Checkpoint
    seed: int
    top_k: int
    bias: BiasState  # what every sample starts with
    step_controls: list[StepControl]
    matchers: list[Matcher]  # what every sample starts with
    ends: frozenset[int]  # the tokens that end a sample
    scores: PromptScores | None
    vectors: list[VectorTerm]
    plan: Plan | None
    cache_root: bytes | None  # equal for requests that may share pages; None keeps them among its own samples
    writes: bool = True  # if not, it runs as a request for one token, and that is thrown away
    # The rest is set while it runs.
    inbox: list[Chunk] = field(default_factory=list)  # where its chunks go
    has_reader: bool = False  # who waits for each token. Otherwise a sample's only chunk is its last
    unfinished: int = 0  # outputs whose last chunk is not yet in the inbox
    cached_tokens: int = 0
    first_token_at: float | None = None  # by time.monotonic
    first_tokens: list[Drawn] | None = None  # one for each start, if they must differ

    @property
    def given_ids(self) -> list[int]:
        return self.source_ids or self.prompt_ids

    @property
    def marks(self) -> dict[int, bytes]:
        """For the prefix index: the vectors that begin to act in each page."""
        marks: dict[int, bytes] = {}
        for term in self.vectors:
            mark = term.key + struct.pack("dq", term.strength, term.first)
            marks[term.first // PAGE] = marks.get(term.first // PAGE, b"") + mark
        return marks

    @property
    def is_search(self) -> bool:
        return self.request.num_beams > 1

    @property
    def starts(self) -> int:
        """One search gives all `n` outputs, unless each must begin with a token of its own."""
        return 1 if self.is_search and not self.request.unique_first_token else self.request.n

    @property
    def forced_last(self) -> int | None:
        token = self.checkpoint.forced_last
        if token is None or self.request.ignore_eos:
            return None
        return None if any(token in term.row.banned for term in self.bias.terms) else token

    @property
    def deferred_ends(self) -> frozenset[int]:
        """Under `ignore_eos`, a constrained text takes end-of-text only once its mask allows nothing else."""
        return self.ends.difference(self.request.stop_token_ids) if self.request.ignore_eos else frozenset()

    @property
    def most_cached(self) -> int:
        """The last token drawn is never run."""
        return len(self.prompt_ids) + self.request.max_tokens - 1

    @property
    def work_a_token(self) -> int:
        """Token passes through the model, forward or backward, for one more token of every sample."""
        return self.starts * self.request.num_beams * (self.plan.passes if self.plan else 1)

    @property
    def second_prompt(self) -> Sequence[int]:
        return self.plan.second_prompt if self.plan else ()

    @property
    def prefill_work(self) -> int:
        """Samples share a second prompt up to its last page. On the general path they share only an encoder's pass."""
        if not (self.scope.assets.model or self.source_ids):
            return len(self.prompt_ids) * (self.starts * self.request.num_beams + bool(self.scores))
        second = len(self.second_prompt)
        return len(self.given_ids) + second + (self.starts - 1) * min(second, PAGE)

    @property
    def work(self) -> int:
        return self.prefill_work + self.request.max_tokens * self.work_a_token

    @property
    def pools_from(self) -> int:
        """The first position in a head's mean. In chat it judges the reply, and not the template."""
        if not (self.plan and self.plan.aim):
            return NEVER
        return len(self.prompt_ids) if self.request.messages else 0

    @property
    def scores_from(self) -> int:
        """The first position that must run, cached or not, for the prompt's log-probabilities."""
        return self.scores.next if self.scores and self.scores.missing else NEVER

    @property
    def warnings(self) -> list[str]:
        said = [warning for term in self.bias.terms for warning in term.row.warnings]
        if any(not any(own.any() for own in term.directions.values()) for term in self.vectors):
            said.append(warned("Steer has no effect: its vector is all zeros"))
        if self.vectors and self.request.lift:
            said.append(warned("lift leaves out Steer: it is measured from the steered model"))
        return [*said, *(self.plan.warnings if self.plan else ())]

    @property
    def target(self) -> str | None:
        targets = [own.target for own in self.request.controls if isinstance(own, Valence | Steer) and own.target]
        return (self.plan and self.plan.target) or (targets[0] if targets else None)

    @property
    def continued_ids(self) -> list[int]:
        """The tokens whose text the output's text continues."""
        return [] if self.request.messages and not continues_a_turn(self.request) else self.prompt_ids

    def text_stream(self) -> TextStream:
        return TextStream(self.scope.vocabulary, self.continued_ids, self.request.stop)

    def finish(self, last_chunks: list[Chunk]) -> None:
        self.inbox += last_chunks  # first, as a reader on another thread stops once nothing is unfinished
        self.unfinished -= len(last_chunks)


class Preparer:
    """Checks a request against one model. It changes nothing in the core, so any thread may use it."""

    def __init__(
        self, assets: Assets, checkpoint: Checkpoint, positions: int, embeddings: int, settings: Settings
    ) -> None:
        """`embeddings` is the number of ids that the model can read."""
        self._vocabulary, self._assets, self._biases = assets.vocabulary, assets, BiasMaker()
        self._checkpoint, self._positions, self._embeddings = checkpoint, positions, embeddings
        self._number_bytes = settings.dtype.itemsize
        self._sharing, self._backend = settings.prefix_cache, backend_name(settings.backend, settings.device)

    def prepare(
        self, request: Request, handle: int, terms: Terms, cache_room: Callable[[PreparedRequest], int]
    ) -> PreparedRequest:
        """`cache_room` gives the `max_tokens` that an empty cache would hold."""
        request = self._checkpoint.filled(request)
        _check_choosing(request, terms, self._vocabulary.size)
        if open_ended := request.max_tokens == OPEN_ENDED:
            request = replace(request, max_tokens=max(request.min_tokens, 1))
        prepared = self._prepared(request, handle, terms)
        if open_ended:
            length, reach = len(prepared.prompt_ids), prepared.plan.reach if prepared.plan else 0
            most = min(self._positions - length - reach, cache_room(prepared))
            if terms.max_work:
                most = min(most, (terms.max_work - prepared.prefill_work) // prepared.work_a_token)
            prepared.request = replace(request, max_tokens=max(most, request.max_tokens))
        return prepared if prepared.request.max_tokens else self._only_scored(prepared)

    def _only_scored(self, prepared: PreparedRequest) -> PreparedRequest:
        kept = {name: getattr(prepared.request, name) for name in ("prompt", "messages", "id", "metadata", "n")}
        request = with_fallbacks(Request(**kept, max_tokens=1, temperature=0, logprobs=prepared.request.logprobs))
        bare: dict[str, Any] = {"step_controls": [], "matchers": [], "plan": None}
        return replace(prepared, request=request, writes=False, bias=BiasState([], self._vocabulary, ()), **bare)

    def _prepared(self, request: Request, handle: int, terms: Terms) -> PreparedRequest:
        (prompt, ids), source = self._encode(request), []
        if self._checkpoint.decoder_start is not None:
            ids, source = [self._checkpoint.decoder_start], ids
        if len(source) > self._positions:
            raise self._overflow("prompt", f"the prompt's {len(source):,} tokens exceed")
        if len(ids) + request.max_tokens > self._positions:
            cause = f"the prompt's {len(ids):,} tokens plus max_tokens {request.max_tokens:,} exceed"
            raise self._overflow("max_tokens" if len(ids) < self._positions else "prompt", cause)

        own_text = "\n".join(turn["content"] for turn in request.messages) if request.messages else prompt
        scope = Scope(self._vocabulary, self._assets.names_only() if terms.names_only else self._assets, own_text)
        plan = self._plan(own, request, scope, ids) if (own := model_controls(request)) else None
        bias_controls = [control for control in request.controls if isinstance(control, BiasControl)]
        is_document = source or request.messages or any(map(reads_prompt, bias_controls))
        is_reply = bool(request.messages) and not continues_a_turn(request)
        bias = BiasState(
            self._biases.terms(bias_controls, scope, is_reply), self._vocabulary, () if is_document else ids
        )
        vectors = [control.term(scope, len(ids)) for control in request.controls if isinstance(control, VectorControl)]
        if request.lift and len(vectors) == len(request.controls) and any(term.strength for term in vectors):
            raise RequestError("lift", "lift cannot measure Steer, since the unsteered logits are never computed")
        endless = request.ignore_eos and not any(isinstance(own, Constraint) for own in mask_controls(request))
        ends = frozenset(() if endless else self._checkpoint.eos).union(request.stop_token_ids)
        before = "" if source or is_reply else prompt
        output = Output(before, self._checkpoint.eos, ends, request.stop)
        return PreparedRequest(
            handle=handle,
            request=request,
            scope=scope,
            prompt=prompt,
            prompt_ids=ids,
            source_ids=source,
            checkpoint=self._checkpoint,
            seed=secrets.randbits(48) if request.seed is None else request.seed,  # exact as a JSON number
            top_k=min(effective_top_k(request), self._vocabulary.size),
            bias=bias,
            step_controls=[control for control in request.controls if isinstance(control, StepControl)],
            matchers=[control.matcher(scope, output) for control in mask_controls(request)],
            ends=ends,
            scores=None if request.prompt_logprobs is None else self._scores(ids, request.prompt_logprobs),
            vectors=[term for term in vectors if term.strength],
            plan=plan,
            cache_root=hashlib.sha256(repr(request.cache_salt).encode()).digest() if self._sharing else None,
        )

    def _scores(self, ids: list[int], best: int) -> PromptScores:
        if self._checkpoint.decoder_start is not None:
            raise RequestError("prompt_logprobs", "an encoder-decoder gives its prompt no log-probabilities")
        if max(ids) >= self._vocabulary.size:
            raise RequestError("prompt", f"prompt has token {max(ids)}, which is no token that the model can write")
        return PromptScores(ids, best)

    def _overflow(self, field: str, cause: str) -> RequestError:
        """LangChain knows it by "prompt is too long", and LiteLLM by the words after that."""
        known = f"the prompt is too long, since this model's maximum context length is {self._positions} tokens"
        return RequestError(field, f"{known}: {cause} the model's {self._positions:,} positions", "too_long")

    def _plan(self, controls: list[ModelControl], request: Request, scope: Scope, ids: list[int]) -> Plan:
        first, *others = controls
        if not self._assets.model:
            raise RequestError("controls", f"{type(first).__name__} cannot run on this model, only on {FAST_MODELS}")

        def encode(given: Any) -> list[int]:
            prompt, messages = (given, None) if isinstance(given, str) else (None, given)
            return self._encode(replace(request, prompt=prompt, messages=messages))[1]

        cache: dict[str, Any] = {"number_bytes": self._number_bytes, "backend": self._backend}
        plan = first.plan(Asked(**vars(scope), **cache, prompt_ids=ids, encode=encode, others=others), request.trace)
        if len(ids) + request.max_tokens + plan.reach > self._positions:
            raise self._overflow(plan.reach_field, f"the prompt, max_tokens and {plan.reach_field} exceed")
        return plan

    def _encode(self, request: Request) -> tuple[str, list[int]]:
        if request.messages and len(request.messages) > self._positions:
            raise self._overflow("messages", "the messages exceed")
        given = chat_prompt(self._vocabulary.tokenizer, request) if request.prompt is None else request.prompt
        limit = self._positions
        if self._vocabulary.has_more(given, limit) if isinstance(given, str) else len(given) > limit:
            raise self._overflow("prompt", "the prompt exceeds")
        if isinstance(given, str):
            ids = self._vocabulary.encode_prompt(given, special=request.messages is None)
            if wants_bos(request) or (not ids and request.add_bos is None):
                ids = self._vocabulary.after_bos(ids)
        else:
            ids = list(given)
        if not ids:
            raise RequestError("prompt", "the prompt is empty, and no BOS token stands before it")
        if max(ids) >= self._embeddings:
            raise RequestError("prompt", f"prompt has token {max(ids)}, but the ids end at {self._embeddings - 1}")
        return given if isinstance(given, str) else self._vocabulary.decode(ids, special=True), ids


def _check_choosing(request: Request, terms: Terms, vocab: int) -> None:
    if terms.streamed and request.num_beams > 1:
        raise RequestError(
            "num_beams", "beams cannot be streamed, as no token is sure until the end; set num_beams to 1"
        )
    if (token := max(request.stop_token_ids, default=0)) >= vocab:
        raise RequestError("stop_token_ids", f"stop_token_ids has token {token}, but the ids end at {vocab - 1}")
    sampled = request.temperature and request.num_beams == 1
    candidates = min(sampled and effective_top_k(request) or vocab, vocab)
    if request.unique_first_token and request.n > candidates:
        message = (
            f"unique_first_token needs {request.n} first tokens, and top_k or the vocabulary leaves {candidates:g}"
        )
        raise RequestError("unique_first_token", message)
