"""Requests that reach us inside another server: flat arguments, named assets, and nothing that may raise mid-batch."""

import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tiltlm.hosts.bias import HostedBias, bias_controls
from tiltlm.plugins import import_plugin
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Items, check, refuse
from tiltlm_engine.base.files import is_safetensors
from tiltlm_engine.controls.bias import REMEMBERED_ROWS, BiasState
from tiltlm_engine.controls.builtin import NIWF, PPMI, BiasControl, Valence


def read_arguments(arguments: Mapping[str, Any]) -> tuple[list[BiasControl], bool | None]:
    """A request's `controls` and `chat`. The first is a list, or JSON text where the host allows no nested objects."""
    given, chat = arguments.get("controls"), arguments.get("chat")
    if given is None:
        return [], None
    _operators_assets()
    try:
        given = json.loads(given) if isinstance(given, str) else given
        listed = check("controls", [given] if isinstance(given, Mapping) else given, Items[Any])
        parsed = [json.loads(entry) if isinstance(entry, str) else entry for entry in listed]
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError("controls", f"controls is not JSON: {error}") from None
    if chat not in (None, 0, 1):
        refuse("chat", "0 or 1", chat)
    return bias_controls(parsed), None if chat is None else bool(chat)


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """All that can be refused without the tokenizer, which a host's front end does not lend."""
    controls, _ = read_arguments(arguments)
    for control in controls:
        kind = "lexicon" if isinstance(control, Valence) else "corpus"
        name = getattr(control, kind) if isinstance(control, NIWF | PPMI | Valence) else None
        if name is None or control.reads_prompt:
            continue
        if name not in (paths := _operators_assets()):
            raise RequestError(kind, f"no {kind} is named {name!r} in TILTLM_ASSETS; there are: {sorted(paths)}")
        if isinstance(control, PPMI):
            _check_context(paths[name], tuple(control.context), control.variants)


def operators_bias(tokenizer: Any) -> HostedBias:
    if tokenizer is None:
        raise TiltError("tiltlm's controls need the tokenizer, and the server was started without one")
    bias = HostedBias(tokenizer, allow_paths=False)
    for name, path in _operators_assets().items():
        bias.assets.register(name, path)
    return bias


class Followed:
    """One of the host's sequences. If its controls cannot be applied, it has an `error` in place of a state."""

    def __init__(self, bias: HostedBias, arguments: Mapping[str, Any], prompt: Sequence[int]) -> None:
        self.seen = 0  # tokens of the output
        self.error: str | None = None
        try:
            controls, chat = read_arguments(arguments)
            self._state = bias.start(controls, prompt, chat)
        except TiltError as error:
            self.error = str(error)
            logging.getLogger("tiltlm").error("a request's controls were refused: %r", self.error)

    def after(self, new: Sequence[int], drafts: Sequence[int] = ()) -> BiasState:
        """The state once `new` tokens are appended for good, and `drafts` for this row alone."""
        for token in new:
            self._state.add(token)
        self.seen += len(new)
        state = self._state.copy() if len(drafts) else self._state
        for token in drafts:
            state.add(token)
        return state


@functools.cache
def _operators_assets() -> dict[str, str]:
    """Their paths by name. This also imports the operator's own controls, once in each of the host's processes."""
    for module in filter(None, os.environ.get("TILTLM_PLUGINS", "").split(",")):
        import_plugin(module.strip())
    try:
        return TypeAdapter(dict[str, str]).validate_json(os.environ.get("TILTLM_ASSETS") or "{}")
    except ValueError:
        raise TiltError("""TILTLM_ASSETS must be JSON such as {"news": "news.safetensors"}""") from None


@functools.lru_cache(REMEMBERED_ROWS)
def _check_context(path: str, context: tuple[str, ...], variants: bool) -> None:
    """Remembered, since it searches the whole index and holds up the host's front end."""
    if index := _index(path):
        match_context(index, context, variants)


@functools.cache
def _index(path: str) -> Corpus | None:
    file = Path(path).expanduser()
    return Corpus.load(file) if is_safetensors(file) else None
