"""The engine's output types (`Completion`, and `Chunk` for streams) and its statistics."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tiltlm_engine.base.errors import RequestError


@dataclass(frozen=True)
class Choice:
    """PPLM's two candidates for one token."""

    winner: str  # "steered" where that changed the token, and otherwise "unsteered"
    unsteered_id: int
    steered_id: int
    unsteered_valence: float
    steered_valence: float


class TokenLogprobs(NamedTuple):
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the top-k token ids, with their logprobs
    lift: float
    choice: Choice | None = None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished sample or, with `error` set, a request that failed."""

    id: str | int | None
    index: int = 0
    prompt: str = ""
    text: str = ""  # of a chat reply: its answer alone
    reasoning: str | None = None
    reasoning_tokens: int | None = None
    tool_calls: list[dict[str, Any]] | None = None  # in OpenAI's shape, as `messages` takes them
    token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which the prefix cache already had
    finish_reason: str = "error"  # or "stop", "length", "tool_calls", "content_filter", "cancelled"
    seed: int | None = None
    metadata: Any = None
    label: str | None = None
    target: str | None = None
    score: float | None = None  # in beam search
    verified: bool | None = None  # whether it passed `Verify`
    verify_score: float | None = None
    attempts: int | None = None  # that `Verify` drew, this one and those that it dropped
    token_logprobs: list[float] | None = None
    logprobs: list[list[tuple[int, float]]] | None = None
    token_lifts: list[float] | None = None
    readings: list[list[float]] | None = None  # for each probe, a number for each token
    trace: list[Choice | None] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None  # None for the first token, which nothing predicts
    prompt_top_logprobs: list[list[tuple[int, float]] | None] | None = None
    warnings: list[str] | None = None
    error: RequestError | None = None

    def to_dict(self) -> dict[str, Any]:
        """The record that a batch's output file holds. Optional fields that are None are left out."""
        if self.error:
            return {"id": self.id, "error": self.error.to_dict()}
        record = {name: x for name, x in vars(self).items() if x is not None or name in ("id", "seed", "metadata")}
        return record | ({"trace": [x and asdict(x) for x in self.trace]} if self.trace else {})


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One step's new tokens for one sample. Its last chunk has a `finish_reason` and the whole `completion`."""

    handle: int
    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] | None = None  # whole, in the last chunk
    token_ids: list[int] = field(default_factory=list)
    token_logprobs: list[float] | None = None
    logprobs: list[list[tuple[int, float]]] | None = None
    token_lifts: list[float] | None = None
    readings: list[list[float]] | None = None  # for each probe, a number for each token
    trace: list[Choice | None] | None = None
    finish_reason: str | None = None
    error: RequestError | None = None
    completion: Completion | None = None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """An engine's current load, and its totals since it started."""

    waiting: int  # sequences
    running: int  # sequences
    cache_bytes_used: int
    cache_bytes_total: int
    bias_rows: int  # rows of the bias table that running requests use
    prompt_tokens: int  # run through the model so far
    generated_tokens: int
    cached_tokens: int = 0  # of prompts, which the prefix cache had
    preemptions: int = 0
    drafted_tokens: int = 0  # that speculative decoding has put through the model
    accepted_tokens: int = 0  # those of them that were then drawn


@dataclass
class Counters:
    """The running totals of `Stats`."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
