"""What a host may ask of the requests that it forwards."""

from dataclasses import dataclass

from tiltlm_engine.base.errors import RequestError

OPEN_ENDED = 2**62 + 1  # as `max_tokens`: as many as the model, the cache and `max_work` allow


@dataclass(frozen=True, kw_only=True)
class Terms:
    names_only: bool = False  # whatever the engine's `allow_paths` says
    max_work: int | None = None  # token passes
    streamed: bool = False


def check_work(work: int, terms: Terms) -> None:
    if terms.max_work and work > terms.max_work:
        message = f"the prompt, max_tokens, n and controls need {work:,} token passes; the limit is {terms.max_work:,}"
        raise RequestError("max_tokens", message, "too_long")
