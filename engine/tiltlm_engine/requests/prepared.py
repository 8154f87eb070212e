"""A request made ready to run: its prompt as tokens, and its controls as bias rows."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls import BiasControl, Scope, StepControl, Valence
from tiltlm_engine.controls.base import ModelControl, Plan
from tiltlm_engine.controls.bias_rows import BiasMaker, BiasTerm
from tiltlm_engine.controls.pplm.control import PplmPlan
from tiltlm_engine.models.families import FAST_MODELS
from tiltlm_engine.requests.bias_state import BiasState
from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.limits import Terms, work_a_token
from tiltlm_engine.requests.request import Request, effective_top_k, model_control, searches_or_samples, wants_bos
from tiltlm_engine.requests.results import Completion, Drawn
from tiltlm_engine.text.vocabulary import Vocabulary

LONGEST_TOKEN = 256  # characters; a prompt longer than this many a position is refused without being tokenised


@dataclass(eq=False)
class Job:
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
    plan: Plan | None
    open_ended: bool = False  # it has all the `max_tokens` there is room for, and will likely end long before
    started: int = 0  # of `starts`
    first_tokens: list[Drawn] | None = None  # one for each start, if they must differ
    found: dict[int, list[Completion]] = field(default_factory=dict)  # by each search so far, best first

    @property
    def given_ids(self) -> list[int]:
        return self.source_ids or self.prompt_ids

    @property
    def is_search(self) -> bool:
        return self.request.num_beams > 1

    @property
    def starts(self) -> int:
        return searches_or_samples(self.request)

    @cached_property
    def forced_last(self) -> int | None:
        token = self.checkpoint.forced_last
        return (
            None
            if token is None or self.request.ignore_eos or any(token in x.row.banned for x in self.biases)
            else token
        )

    @property
    def biases(self) -> list[BiasTerm]:
        return self.bias.terms

    @property
    def is_pplm(self) -> bool:
        return isinstance(self.plan, PplmPlan)

    @property
    def waiting(self) -> int:
        return self.starts - self.started

    @property
    def most_cached(self) -> int:
        """The last token drawn is never run."""
        return len(self.prompt_ids) + self.request.max_tokens - 1

    @property
    def work(self) -> int:
        """Token passes through the model, at most."""
        return len(self.given_ids) + self.request.max_tokens * work_a_token(self.request)

    @property
    def first_judged(self) -> int:
        """The first position in a head's mean. In chat it judges the reply, and not the template."""
        return len(self.prompt_ids) if self.request.messages else 0

    @property
    def traced(self) -> bool:
        return self.request.trace and self.is_pplm

    @property
    def label(self) -> str | None:
        return self.plan.aim.label if self.plan and self.plan.aim else None

    @property
    def target(self) -> str | None:
        targets = (control.target for control in self.request.controls if isinstance(control, Valence))
        return (self.plan and self.plan.target) or next(targets, None)


class JobMaker:
    """Checks a request against one model. It changes nothing in the loop, so any thread may use it."""

    def __init__(
        self, vocabulary: Vocabulary, assets: Assets, checkpoint: Checkpoint, positions: int, embeddings: int
    ) -> None:
        self._vocabulary, self._assets, self._biases = vocabulary, assets, BiasMaker()
        self._checkpoint, self._positions, self._embeddings = checkpoint, positions, embeddings

    def make(self, request: Request, handle: int, terms: Terms, cache_room: Callable[[Job], int]) -> Job:
        """`cache_room` gives the `max_tokens` that an empty cache would hold."""
        request = self._checkpoint.filled(request)
        _check_choosing(request, terms, self._vocabulary.size)
        if terms.to_the_end:
            request = replace(request, max_tokens=max(request.min_tokens, 1))
        job = self._job(request, handle, terms)
        if terms.to_the_end:
            held, reach = len(job.prompt_ids), job.plan.reach if job.plan else 0
            affordable = (terms.max_work - held) // work_a_token(request) if terms.max_work else self._positions
            most = min(self._positions - held - reach, cache_room(job), affordable)
            job.request, job.open_ended = replace(request, max_tokens=max(most, request.max_tokens)), True
        return job

    def _job(self, request: Request, handle: int, terms: Terms) -> Job:
        (prompt, ids), source = self._encode(request), []
        if self._checkpoint.decoder_start is not None:
            ids, source = [self._checkpoint.decoder_start], ids
        if len(source) > self._positions:
            message = f"the prompt's {len(source):,} tokens exceed the model's {self._positions:,} positions"
            raise RequestError("prompt", message, "too_long")
        if len(ids) + request.max_tokens > self._positions:
            message = (
                f"the prompt's {len(ids):,} tokens plus max_tokens {request.max_tokens:,} "
                f"exceed the model's {self._positions:,} positions"
            )
            raise RequestError("max_tokens" if len(ids) < self._positions else "prompt", message, "too_long")

        own_text = "\n".join(turn["content"] for turn in request.messages) if request.messages else prompt
        scope = Scope(self._vocabulary, self._assets.names_only() if terms.names_only else self._assets, own_text)
        plan = self._plan(control, request, scope, len(ids)) if (control := model_control(request)) else None
        bias_controls = [control for control in request.controls if isinstance(control, BiasControl)]
        is_document = source or request.messages or any(control.reads_prompt for control in bias_controls)
        bias = BiasState(self._biases.terms(bias_controls, scope), self._vocabulary, () if is_document else ids)
        return Job(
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
            plan=plan,
        )

    def _plan(self, control: ModelControl, request: Request, scope: Scope, prompt_tokens: int) -> Plan:
        if not self._assets.model:
            raise RequestError("controls", f"{type(control).__name__} cannot run on this model, only on {FAST_MODELS}")
        plan = control.plan(scope, request.trace)
        if prompt_tokens + request.max_tokens + plan.reach > self._positions:
            message = f"the prompt, max_tokens and horizon exceed the model's {self._positions:,} positions"
            raise RequestError("horizon", message, "too_long")
        return plan

    def _encode(self, request: Request) -> tuple[str, list[int]]:
        tokenizer = self._vocabulary.tokenizer
        given = _apply_template(tokenizer, request) if request.prompt is None else request.prompt
        if len(given) > self._positions * (LONGEST_TOKEN if isinstance(given, str) else 1):
            raise RequestError("prompt", f"the prompt exceeds the model's {self._positions:,} positions", "too_long")
        if isinstance(given, str):
            ids = tokenizer.encode(given, add_special_tokens=request.messages is None, verbose=False)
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
    sampled = request.temperature and request.num_beams == 1
    candidates = min(sampled and effective_top_k(request) or vocab, vocab)
    if request.unique_first_token and request.n > candidates:
        message = (
            f"unique_first_token needs {request.n} first tokens, and top_k or the vocabulary leaves {candidates:g}"
        )
        raise RequestError("unique_first_token", message)


def _apply_template(tokenizer: Any, request: Request) -> str:
    if not tokenizer.chat_template:
        raise RequestError("messages", f"{tokenizer.name_or_path or 'this model'} has no chat template; give a prompt")
    try:
        text = tokenizer.apply_chat_template(list(request.messages or ()), add_generation_prompt=True, tokenize=False)
        text.encode()  # a turn's other keys may bring a lone surrogate
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError("messages", f"the model's chat template refused the messages: {error}") from None
    return text
