"""What the engine asks of a way to run a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.scheduler.share import PplmBudget


class Runner(Protocol):
    cache_bytes_total: int
    prompt_tokens: int  # run so far

    @property
    def cache_bytes_used(self) -> int: ...

    def check(self, job: Job) -> None:
        """Refuse a job that would not fit even an empty cache."""

    def most_tokens(self, job: Job) -> int:
        """The `max_tokens` to give a job that has none of its own."""

    def admit(self, waiting: Iterable[Job], room: int, budget: PplmBudget) -> list[Row]:
        """Start up to `room` rows that the cache can see through to their end."""

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Logits | None]:
        """Advance the running rows. Gives those that are due a token, and their logits. PPLM's rows come last."""

    def branch(self, beams: Sequence[Row], children: Mapping[Row, Row]) -> None:
        """All of one search's beams give way to these, each of which has one token more than its parent."""

    def release(self, row: Row) -> None: ...

    def forget(self, job: Job) -> None:
        """The job has ended, and all its rows are released."""


def check_fits(needed: int, total: int) -> None:
    if needed > total:
        message = (
            f"the prompt, max_tokens and controls need {needed:,} bytes of cache, but cache_memory gives {total:,}"
        )
        raise RequestError("max_tokens", message, "too_long")
