"""Preprocessing: validates a request against one model, tokenises its prompt, and resolves its controls."""

import functools
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tiltlm_engine.assets.classifier import Classifiers
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.assets.vectors import MAX_LAYERS
from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Integer, Items, check
from tiltlm_engine.chat.reply_parser import Region, ReplyParser
from tiltlm_engine.chat.template import ChatTemplate
from tiltlm_engine.controls.base import (
    Matcher,
    OutputContext,
    PlanScope,
    VectorControl,
    reads_prompt,
    resolve_layers,
    warn_once,
)
from tiltlm_engine.controls.baseline import BaselineExecutor, baseline_plan
from tiltlm_engine.controls.bias import BiasCache, BiasState
from tiltlm_engine.controls.builtin import BiasControl, Constraint, Scope, Steer, StepControl, Valence
from tiltlm_engine.controls.executor import ControlPlan
from tiltlm_engine.controls.judge import JudgeScope, Verification
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.steering import VectorTerm
from tiltlm_engine.outputs import Chunk, Completion, TokenLogprobs
from tiltlm_engine.requests import request as requests
from tiltlm_engine.requests.chat_prompt import call_matcher, chat_prompt, reply_parser
from tiltlm_engine.requests.generation_config import GenerationConfig
from tiltlm_engine.requests.phase import Phase
from tiltlm_engine.requests.prompt_logprobs import PromptLogprobs
from tiltlm_engine.requests.prompt_states import Pool, PromptStates
from tiltlm_engine.requests.request import OPEN_ENDED, Request, ServingLimits, continues_last_turn, effective_top_k
from tiltlm_engine.requests.sampling_params import DEFAULT_TOP_K
from tiltlm_engine.text.detokenizer import Detokenizer

TOOL_FIELDS_UNSET: dict[str, Any] = {"tools": (), "tool_choice": None}
NEVER = 1 << 40  # a position that no sequence reaches


@dataclass(eq=False)
class PreparedRequest:
    handle: int
    params: Request  # with every default filled in
    scope: Scope
    generation: GenerationConfig
    prompt: str
    prompt_ids: list[int]  # what the output continues: for an encoder-decoder, the decoder's start token
    encoder_ids: list[int]
    seed: int
    top_k: int
    stop_token_ids: frozenset[int]  # with EOS, unless that is ignored
    bias: BiasState
    bans: list[Matcher]  # every mask but the constraints
    constraints: list[Matcher]
    step_controls: list[StepControl]
    vectors: list[VectorTerm]
    plan: ControlPlan | None
    prompt_logprobs: PromptLogprobs | None
    prefix_cache_salt: bytes | None  # equal for requests that may share blocks; None if prefix caching is off for it
    reply_parser: ReplyParser | None = None  # of a chat reply that may hold reasoning or tool calls
    call_matcher: Matcher | None = None  # constrains those calls
    prompt_states: PromptStates | None = None
    dry_breakers: list[int] = field(default_factory=list)  # the tokens that hold one of DRY's sequence breakers
    scores_only: bool = False  # `max_tokens` was 0, so it runs for one token, which is discarded
    verification: Verification | None = None  # with one, other requests run in its place: see `resampling.py`
    # The rest is set while it runs.
    sequences: list[Any] = field(default_factory=list)
    outbox: list[Chunk] = field(default_factory=list)
    streams: bool = False  # it gets a chunk for each token, and otherwise only each output's last
    num_unfinished: int = 0  # outputs whose last chunk is not yet in the outbox
    cached_tokens: int = 0
    first_token_at: float | None = None  # by time.monotonic
    first_tokens: list[TokenLogprobs] | None = None  # one for each sequence, under `unique_first_token`

    def __post_init__(self) -> None:
        """Derives what the scheduler and sampler read. `plan` is that of a control that reruns the model, like PPLM."""
        self.input_ids, self.uses_beams = self.encoder_ids or self.prompt_ids, self.params.num_beams > 1
        # One beam search gives all `n` outputs, unless each must begin with a token of its own.
        self.num_sequences = 1 if self.uses_beams and not self.params.unique_first_token else self.params.n
        # Enough candidates for each step that a full set of beams goes on even if every beam could also stop.
        self.num_beam_candidates = self.params.num_beams * max(2, 1 + len(self.generation.eos | self.stop_token_ids))
        self.aux_prompt_ids = self.plan.aux_prompt_ids if self.plan else []  # guidance's negative prompt
        self.kv_multiplier = 1 + self.plan.scratch_kv_multiplier if self.plan else 1  # its KV blocks over a plain one's
        # The tokens whose text the output continues.
        self.continued_ids = [] if self.params.messages and not continues_last_turn(self.params) else self.prompt_ids
        # Under `ignore_eos`, a constrained output takes EOS only once its mask allows nothing else.
        eos = self.stop_token_ids.difference(self.params.stop_token_ids)
        self.deferred_stop_token_ids = eos if self.params.ignore_eos else frozenset()
        self.forced_eos = None if self.params.ignore_eos else self.generation.forced_eos
        if self.forced_eos is not None and any(self.forced_eos in term.row.banned for term in self.bias.terms):
            self.forced_eos = None  # a logit bias of -inf bans that token
        parser, self.forces_call = self.reply_parser, requests.tool_choice(self.params).is_forced
        # Beams and unique first tokens are chosen together, so they keep one set of controls.
        is_joint = self.uses_beams or self.params.unique_first_token
        if is_joint and parser and self.constraints and parser.region is Region.REASONING:
            raise RequestError(
                "num_beams", 'a constraint cannot wait for the reasoning here; set reasoning_effort to "none"'
            )
        self.probes = [term for term in self.vectors if not term.directions]  # those whose readings are reported
        is_steered = len(self.params.controls) > len(self.probes) and not (
            self.params.steer_reasoning and not self.params.tools
        )
        self.has_phases = bool(parser and (is_steered or self.constraints or self.call_matcher) and not is_joint)
        region = parser.region if parser and self.has_phases else Region.ANSWER
        must_call_now = self.forces_call and parser and not parser.can_reason
        self.first_phase = self.phase(Region.CALLS if must_call_now else region, 0)
        if parser and self.constraints and self.first_phase.region is Region.ANSWER:
            parser.start_answer()

    def phase(self, region: Region, start: int, redraws: bool = False) -> Phase:
        """The controls for a region that begins after `start` output tokens."""
        position, steers_reasoning = len(self.prompt_ids) + start, self.params.steer_reasoning
        probes = [_moved(term, start) for term in self.probes]  # they come first, so that their readings do
        if region is Region.CALLS or not (region is Region.ANSWER or steers_reasoning):
            top_k = DEFAULT_TOP_K if self.params.top_k is None else max(self.params.top_k, 0)
            matchers = [self.call_matcher] if self.call_matcher and region is Region.CALLS else []
            no_bias = BiasState([], self.scope.vocabulary, ())
            return Phase(
                region, start, min(top_k, self.scope.vocabulary.size), no_bias, matchers, [], probes, None, NEVER
            )
        # A vector that starts with the output starts with the answer, unless it has steered the reasoning.
        vectors = probes + [
            _moved(x, start) if x.probe or (x.start and not steers_reasoning) else x
            for x in self.vectors
            if x.directions
        ]
        # In a chat, a classifier head judges the reply and not the template.
        pooling_start = (position if self.params.messages else 0) if self.plan and self.plan.head_target else NEVER
        constraints = self.constraints if region is Region.ANSWER else []
        controls = self.bias, self.bans + constraints, self.step_controls, vectors, self.plan
        return Phase(region, start, self.top_k, *controls, pooling_start, redraws and bool(constraints))

    def error_chunk(self, error: RequestError, index: int) -> Chunk:
        """The last chunk of an output that failed."""
        failed = Completion(id=self.params.id, prompt=self.prompt, metadata=self.params.metadata, error=error)
        return Chunk(handle=self.handle, index=index, finish_reason="error", error=error, completion=failed)

    def boosted(self, factor: float) -> "PreparedRequest":
        """A copy whose added vectors, and whose biases toward a sentiment, are `factor` times as strong."""
        bias = self.bias.copy()
        bias.terms = [replace(x, scale=x.scale * factor) if x.row.decay else x for x in bias.terms]
        vectors = [x if x.ablates else replace(x, strength=x.strength * factor) for x in self.vectors]
        return replace(self, bias=bias, vectors=vectors)

    @property
    def max_attempts(self) -> int:
        """How often each output may be drawn. It is once where another draw could not differ, or be unique."""
        params, verification = self.params, self.verification
        if not verification or self.uses_beams or params.unique_first_token or not params.temperature:
            return 1
        return verification.attempts

    @property
    def num_judged(self) -> int:
        """The most texts that a judge reads. Each counts as one pass through the model, whatever the judge."""
        return self.params.n * self.max_attempts if self.verification else 0

    @property
    def passes_per_token(self) -> int:
        """Token passes through the model, forward or backward, for one more token of every output."""
        passes = self.num_sequences * self.params.num_beams * (self.plan.passes if self.plan else 1)
        return passes * self.max_attempts + self.num_judged

    @property
    def num_prefill_tokens(self) -> int:
        """How many tokens the request's prefills run through the model, which a server's `max_work` counts."""
        length, redraws = len(self.input_ids), self.params.n * (self.max_attempts - 1)
        judged = self.num_judged * length if self.verification and self.verification.prefix else 0
        if not (self.scope.assets.native_model or self.encoder_ids):  # transformers prefills each row on its own
            return length * (self.num_sequences * self.params.num_beams + bool(self.prompt_logprobs) + redraws) + judged
        aux = len(self.aux_prompt_ids)  # a negative prompt; outputs after the first rerun only its last KV block
        rerun = length if self.encoder_ids else min(length, BLOCK_SIZE)  # of the prompt, by a new attempt
        return length + aux + (self.num_sequences - 1 + redraws) * min(aux, BLOCK_SIZE) + redraws * rerun + judged

    @property
    def work(self) -> int:
        """The most tokens that the request runs through the model, forward or backward, for a server's `max_work`."""
        return self.num_prefill_tokens + self.params.max_tokens * self.passes_per_token

    @property
    def first_unread(self) -> int:
        """The first prompt position whose logprobs or hidden states are still wanted, so that it must run."""
        if self.prompt_states and not self.prompt_states.is_complete:
            return self.prompt_states.position
        return len(self.prompt_logprobs.entries) if self.prompt_logprobs and self.prompt_logprobs.num_missing else NEVER

    @property
    def warnings(self) -> list[str]:
        warnings = [warning for term in self.bias.terms for warning in term.row.warnings]
        steering = [term for term in self.vectors if term.directions]
        if any(not any(direction.any() for direction in term.directions.values()) for term in steering):
            warnings.append(warn_once("Steer has no effect: its vector is all zeros"))
        if steering and self.params.lift and not (self.plan and self.plan.executor is BaselineExecutor):
            warnings.append(warn_once("lift leaves out Steer: it is measured from the steered model"))
        return [*warnings, *(self.plan.warnings if self.plan else ())]

    @property
    def sentiment(self) -> str | None:
        """The sentiment that its controls steer toward, if any does."""
        targets = [x.target for x in self.params.controls if isinstance(x, Valence | Steer) and x.target]
        return (self.plan and self.plan.sentiment) or (targets[0] if targets else None)

    def new_detokenizer(self) -> Detokenizer | ReplyParser:
        if self.reply_parser:
            return self.reply_parser.copy()
        return Detokenizer(self.scope.vocabulary, self.continued_ids, self.params.stop)

    def finish(self, last_chunks: list[Chunk]) -> None:
        self.outbox += last_chunks  # first, since a reader on another thread stops once nothing is unfinished
        self.num_unfinished -= len(last_chunks)


class Preprocessor:
    """Thread-safe."""

    def __init__(
        self,
        assets: Assets,
        classifiers: Classifiers,
        generation: GenerationConfig,
        positions: int,
        num_embeddings: int,
        config: EngineConfig,
        model: CausalLM | None,
    ) -> None:
        self._model, self._classifiers = model, classifiers  # the model is None on the general path
        self._template_for = functools.lru_cache(1)(lambda source: ChatTemplate(assets.vocabulary))
        self._tokens_with = functools.lru_cache(16)(assets.vocabulary.tokens_with)
        self._vocabulary, self._assets, self._biases, self._config = assets.vocabulary, assets, BiasCache(), config
        self._generation, self._positions, self._num_embeddings = generation, positions, num_embeddings

    def prepare(
        self,
        request: Request,
        handle: int,
        limits: ServingLimits,
        max_tokens_that_fit: Callable[[PreparedRequest, int], int],
    ) -> PreparedRequest:
        """Validates and resolves a request. An open-ended one gets the largest `max_tokens` that all limits allow."""
        request = self._generation.with_defaults(request)
        _check_sampling(request, limits, self._vocabulary.size)
        if open_ended := request.max_tokens == OPEN_ENDED:
            request = replace(request, max_tokens=max(request.min_tokens, 1))
        if judges := requests.judge_controls(request):  # each attempt runs as the request would without them
            request = requests.with_fields(request, controls=tuple(x for x in request.controls if x is not judges[0]))
        prepared = self._resolve(request, handle, limits)
        if judges and request.max_tokens:
            prepared.verification = judges[0].verification(self._judge_scope(prepared, limits))
        if open_ended:
            most = self._positions - len(prepared.prompt_ids) - (prepared.plan.extra_positions if prepared.plan else 0)
            if limits.max_work:
                most = min(most, (limits.max_work - prepared.num_prefill_tokens) // prepared.passes_per_token)
            prepared.params = replace(request, max_tokens=max(max_tokens_that_fit(prepared, most), request.max_tokens))
        return prepared if prepared.params.max_tokens else self._for_scoring_only(prepared)

    @property
    def _template(self) -> ChatTemplate:
        return self._template_for(str(self._vocabulary.tokenizer.chat_template))  # which a user may replace

    def read_hidden_states(self, prepared: PreparedRequest, layers: Any, pool: Any) -> PromptStates:
        """Makes a request from `hidden_states_request` gather these layers' outputs, by default all."""
        if not (model := self._assets.identity) or self._generation.decoder_start is not None:
            raise RequestError(None, "hidden states can be read only from a causal model that has a list of blocks")
        layers = check(
            "layers",
            range(model.layers) if layers is None else layers,
            Items[Integer],
            min_length=1,
            max_length=MAX_LAYERS,
        )
        sizes = len(prepared.prompt_ids), resolve_layers(layers, model.layers), model.width
        prepared.prompt_states, prepared.prompt_logprobs = PromptStates(*sizes, check("pool", pool, Pool)), None
        return prepared.prompt_states

    def _judge_scope(self, prepared: PreparedRequest, limits: ServingLimits) -> JudgeScope:
        request, plan, scope = prepared.params, prepared.plan, prepared.scope
        given = request.messages[-1]["content"] if request.messages and continues_last_turn(request) else ""
        continues_prompt = not (request.messages or prepared.encoder_ids)
        text = scope.prompt if isinstance(request.prompt, str | None) else self._vocabulary.decode(prepared.input_ids)
        may_load = self._config.allow_paths and not limits.names_only
        return JudgeScope(
            **vars(scope),
            label=plan.head_target.label if plan and plan.head_target else None,
            sentiment=prepared.sentiment,
            continues_prompt=continues_prompt,
            with_prompt=f"{text}" if continues_prompt or given else f"{text}\n",
            without_prompt=given,
            find_classifier=functools.partial(self._classifiers.find, may_load=may_load),
        )

    def _for_scoring_only(self, prepared: PreparedRequest) -> PreparedRequest:
        """A request with `max_tokens=0` runs as a greedy one for one token, with no control but its vectors."""
        names = "prompt", "messages", "id", "metadata", "n", "logprobs"
        kept = {name: getattr(prepared.params, name) for name in names}
        params = requests.with_fallbacks(Request(**kept, max_tokens=1, temperature=0))
        bias = BiasState([], self._vocabulary, ())
        unset: dict[str, Any] = {"step_controls": [], "bans": [], "constraints": [], "plan": None, "reply_parser": None}
        return replace(prepared, params=params, scores_only=True, bias=bias, **unset)

    def _resolve(self, request: Request, handle: int, limits: ServingLimits) -> PreparedRequest:
        """Tokenises the prompt, checks its length, and turns each control into what the engine runs."""
        (prompt, ids), encoder_ids, eos = self._encode(request), [], self._generation.eos
        if self._generation.decoder_start is not None:
            ids, encoder_ids = [self._generation.decoder_start], ids
        if len(encoder_ids) > self._positions:
            raise self._too_long("prompt", f"the prompt's {len(encoder_ids):,} tokens exceed")
        if len(ids) + request.max_tokens > self._positions:
            cause = f"the prompt's {len(ids):,} tokens plus max_tokens {request.max_tokens:,} exceed"
            raise self._too_long("max_tokens" if len(ids) < self._positions else "prompt", cause)

        user_text = "\n".join(turn["content"] for turn in request.messages) if request.messages else prompt
        assets = self._assets.without_paths() if limits.names_only else self._assets  # clients may not name files
        scope = Scope(self._vocabulary, assets, user_text)
        plan, mask_controls = self._plan(request, scope, ids), requests.mask_controls(request)
        bias_controls = [control for control in request.controls if isinstance(control, BiasControl)]
        # A `once` bias gives no bonus to a word already in the text. An answer or a summary may reuse the prompt's.
        may_reuse_prompt = encoder_ids or request.messages or any(map(reads_prompt, bias_controls))
        is_reply = bool(request.messages) and not continues_last_turn(request)
        terms = self._biases.terms(bias_controls, scope, is_reply)
        bias = BiasState(terms, self._vocabulary, used=() if may_reuse_prompt else ids)
        vectors = [control.term(scope, len(ids)) for control in request.controls if isinstance(control, VectorControl)]
        # `lift` asks how far the controls raised each token's logprob. Steer's vectors act inside the forward pass.
        if request.lift and any(term.strength for term in vectors):
            if self._model and not plan and request.num_beams == 1:
                plan = baseline_plan(ids)
            elif len(vectors) == len(request.controls):
                raise RequestError("lift", "lift cannot measure Steer with beams or on the general path")
        choice, parser = (
            requests.tool_choice(request),
            reply_parser(self._template, self._vocabulary, request, prompt, ids),
        )
        is_constrained = choice.is_constrained or any(isinstance(control, Constraint) for control in mask_controls)
        after_calls = choice.functions and self._vocabulary.added_tokens.get(
            self._template.tool_format(choice).stop_token
        )
        ends = (
            ()
            if request.ignore_eos and not is_constrained
            else eos | ({after_calls} if isinstance(after_calls, int) else set())
        )
        stop_token_ids = frozenset(ends).union(request.stop_token_ids)
        output = OutputContext("" if encoder_ids or is_reply else prompt, eos, stop_token_ids, request.stop)
        salt = hashlib.sha256(repr(request.cache_salt).encode()).digest() if self._config.prefix_cache else None
        return PreparedRequest(
            handle=handle,
            params=request,
            scope=scope,
            generation=self._generation,
            prompt=prompt,
            prompt_ids=ids,
            encoder_ids=encoder_ids,
            seed=secrets.randbits(48) if request.seed is None else request.seed,  # exact as a JSON number
            top_k=min(effective_top_k(request), self._vocabulary.size),
            stop_token_ids=stop_token_ids,
            bias=bias,
            bans=[x.matcher(scope, output) for x in mask_controls if not isinstance(x, Constraint)],
            constraints=[x.matcher(scope, output) for x in mask_controls if isinstance(x, Constraint)],
            step_controls=[control for control in request.controls if isinstance(control, StepControl)],
            vectors=[term for term in vectors if term.strength or not term.directions],
            plan=plan,
            prompt_logprobs=None if (top_k := request.prompt_logprobs) is None else self._prompt_logprobs(ids, top_k),
            prefix_cache_salt=salt,
            reply_parser=parser,
            dry_breakers=self._tokens_with(request.dry_sequence_breakers) if request.dry_multiplier else [],
            call_matcher=call_matcher(self._template, request, scope, output),
        )

    def _prompt_logprobs(self, ids: list[int], top_k: int) -> PromptLogprobs:
        if self._generation.decoder_start is not None:
            raise RequestError("prompt_logprobs", "an encoder-decoder gives its prompt no log-probabilities")
        if max(ids) >= self._vocabulary.size:
            raise RequestError("prompt", f"prompt has token {max(ids)}, which is no token that the model can write")
        return PromptLogprobs(ids, top_k)

    def _too_long(self, field: str, cause: str) -> RequestError:
        """The error for a context overflow. LangChain and LiteLLM recognise it by its first two phrases."""
        known = f"the prompt is too long, since this model's maximum context length is {self._positions} tokens"
        return RequestError(field, f"{known}: {cause} the model's {self._positions:,} positions", "too_long")

    def _plan(self, request: Request, scope: Scope, ids: list[int]) -> ControlPlan | None:
        """Resolves the request's control that runs the model itself, such as PPLM, into its executor and its costs."""
        if not (controls := requests.model_controls(request)):
            return None
        if not self._model:
            message = f"{type(controls[0]).__name__} cannot run on this model, only on one that takes the fast path"
            raise RequestError("controls", message)

        def encode(given: Any) -> list[int]:
            prompt, messages = (given, None) if isinstance(given, str) else (None, given)
            return self._encode(
                replace(request, prompt=prompt, messages=messages, **({} if messages else TOOL_FIELDS_UNSET))
            )[1]

        more: dict[str, Any] = {"temperature": request.temperature, "trace": request.trace, "model": self._model}
        plan = controls[0].plan(PlanScope(**vars(scope), **more, prompt_ids=ids, encode=encode, others=controls[1:]))
        if len(ids) + request.max_tokens + plan.extra_positions > self._positions:  # it may run past the last token
            name = plan.extra_positions_field  # the control's setting that causes that, such as "horizon"
            raise self._too_long(name, f"the prompt, max_tokens and {name} exceed")
        return plan

    def _encode(self, request: Request) -> tuple[str, list[int]]:
        """The prompt, or the chat's rendered turns, as text and as token ids."""
        if request.messages and len(request.messages) > self._positions:
            raise self._too_long("messages", "the messages exceed")
        given = (
            chat_prompt(self._template, self._vocabulary.tokenizer, request)
            if request.prompt is None
            else request.prompt
        )
        limit = self._positions
        if self._vocabulary.exceeds_tokens(given, limit) if isinstance(given, str) else len(given) > limit:
            raise self._too_long("prompt", "the prompt exceeds")
        if isinstance(given, str):
            ids = self._vocabulary.encode_prompt(given, special=request.messages is None)
            if requests.effective_add_bos(request) or (not ids and request.add_bos is None):
                ids = self._vocabulary.with_bos(ids)
        else:
            ids = list(given)
        if not ids:
            raise RequestError("prompt", "the prompt is empty, and no BOS token stands before it")
        if max(ids) >= self._num_embeddings:
            raise RequestError("prompt", f"prompt has token {max(ids)}, but the ids end at {self._num_embeddings - 1}")
        return given if isinstance(given, str) else self._vocabulary.decode(ids, special=True), ids


def _moved(term: VectorTerm, offset: int) -> VectorTerm:
    """The term for an output that begins `offset` tokens later."""
    if not offset:
        return term
    probe = term.probe and replace(term.probe, first=term.probe.first + offset)
    if probe and probe.pool == "prompt" and not term.directions:  # a lone probe has judged the prompt already
        probe = replace(probe, pool="token")
    return replace(term, start=term.start + offset, end=term.end + offset, probe=probe)


def _check_sampling(request: Request, limits: ServingLimits, vocab_size: int) -> None:
    """Refuses sampling settings that this vocabulary, or streaming, cannot serve."""
    if limits.streamed and request.num_beams > 1:
        message = "beams cannot be streamed, as no token is sure until the end; set num_beams to 1"
        raise RequestError("num_beams", message)
    if (token_id := max(request.stop_token_ids, default=0)) >= vocab_size:
        message = f"stop_token_ids has token {token_id}, but the ids end at {vocab_size - 1}"
        raise RequestError("stop_token_ids", message)
    samples = request.temperature and request.num_beams == 1
    candidates = min(samples and effective_top_k(request) or vocab_size, vocab_size)
    if request.unique_first_token and request.n > candidates:
        message = f"needs {request.n} first tokens, and top_k or the vocabulary leaves {candidates:g}"
        raise RequestError("unique_first_token", f"unique_first_token {message}")
