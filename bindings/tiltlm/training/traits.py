"""Fits a packaged trait to a model, from the trait's pairs of replies."""

import contextlib
from collections.abc import Callable
from typing import Any

from tiltlm.engine import Engine, core_of
from tiltlm.training.vectors import train_vector
from tiltlm_engine.assets.traits import read_pairs
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.chat.template import has_chat
from tiltlm_engine.models.loader.progress import progress_bar
from tiltlm_engine.requests.request import Request


def fit_trait(engine: Engine, trait: str) -> Vector:
    """A chat model is fitted on the replies in its template, and any other on the replies alone."""
    pairs, as_text = read_pairs(trait), _chat_builder(engine) if has_chat(engine.tokenizer) else lambda _, reply: reply
    toward, away = [as_text(x.prompt, x.toward) for x in pairs], [as_text(x.prompt, x.away) for x in pairs]
    with progress_bar(f"fitting {trait}", 1, "step") as bar:

        def progress(stage: str, done: int, total: int) -> None:
            if stage == "fitting":
                bar.total = total
                bar.update()

        vector = train_vector(engine, toward, away, progress=progress)
    vector.training |= {"trait": trait, "credit": "Fitted to tiltlm's model-written pairs"}
    return vector


def _chat_builder(engine: Engine) -> Callable[[str, str], Any]:
    """Returns what makes a chat of a prompt and its reply. An empty system turn displaces a long default one."""
    openings: list[list[dict[str, str]]] = [[], [{"role": "system", "content": ""}]]

    def length(opening: list[dict[str, str]]) -> int:
        return len(core_of(engine).prepare(Request(messages=[*opening, _turn("user", "Hi")], max_tokens=1)).prompt_ids)

    opening = openings[0]
    with contextlib.suppress(RequestError):  # some templates have no system turn
        opening = min(openings, key=length)
    return lambda prompt, reply: [*opening, _turn("user", prompt), _turn("assistant", reply)]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
