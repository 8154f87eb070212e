"""Bias controls inside vLLM's and SGLang's servers: request arguments, named assets and per-sequence state."""

import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tiltlm.adapters.bias import LogitsBiaser, parse_bias_controls
from tiltlm.plugins import import_plugin
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Items, check, refuse
from tiltlm_engine.base.files import is_safetensors
from tiltlm_engine.controls.bias import MAX_CACHED_ROWS, BiasState
from tiltlm_engine.controls.builtin import NIWF, PPMI, BiasControl, Valence


def parse_arguments(arguments: Mapping[str, Any]) -> tuple[list[BiasControl], bool | None]:
    """Returns a request's `controls` and `chat`. Controls may be JSON text, for servers that allow no nesting."""
    controls, chat = arguments.get("controls"), arguments.get("chat")
    if controls is None:
        return [], None
    _load_environment()
    try:
        controls = json.loads(controls) if isinstance(controls, str) else controls
        entries = check("controls", [controls] if isinstance(controls, Mapping) else controls, Items[Any])
        parsed = [json.loads(entry) if isinstance(entry, str) else entry for entry in entries]
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError("controls", f"controls is not JSON: {error}") from None
    if chat not in (None, 0, 1):
        refuse("chat", "0 or 1", chat)
    return parse_bias_controls(parsed), None if chat is None else bool(chat)


def validate_arguments(arguments: Mapping[str, Any]) -> None:
    """Validates a request's controls as far as is possible without the tokenizer, which vLLM's front end withholds."""
    controls, _ = parse_arguments(arguments)
    for control in controls:
        kind = "lexicon" if isinstance(control, Valence) else "corpus"
        name = getattr(control, kind) if isinstance(control, NIWF | PPMI | Valence) else None
        if name is None or control.reads_prompt:
            continue
        if name not in (paths := _load_environment()):
            raise RequestError(kind, f"no {kind} is named {name!r} in TILTLM_ASSETS; there are: {sorted(paths)}")
        if isinstance(control, PPMI):
            _validate_ppmi_context(paths[name], tuple(control.context), control.variants)


def create_server_biaser(tokenizer: Any) -> LogitsBiaser:
    """Returns a biaser for a server, where requests may use the corpora and lexicons in TILTLM_ASSETS, but no path."""
    if tokenizer is None:
        raise TiltError("tiltlm's controls need the tokenizer, and the server was started without one")
    biaser = LogitsBiaser(tokenizer, allow_paths=False)
    for name, path in _load_environment().items():
        biaser.assets.register(name, path)
    return biaser


class TrackedSequence:
    """The bias state of a host engine's sequence. Invalid controls set `error`, since nothing may raise mid-batch."""

    def __init__(self, biaser: LogitsBiaser, arguments: Mapping[str, Any], prompt: Sequence[int]) -> None:
        """Starts one sequence's bias state. Invalid controls set `error`, since raising would stop the whole batch."""
        self.num_output_tokens = 0
        self.error: str | None = None
        try:
            controls, chat = parse_arguments(arguments)
            self._state = biaser.start(controls, prompt, chat)
        except TiltError as error:
            self.error = str(error)
            logging.getLogger("tiltlm").error("a request's controls were refused: %r", self.error)

    def advance(self, new_ids: Sequence[int], draft_ids: Sequence[int] = ()) -> BiasState:
        """Commits `new_ids`, and returns the state after them and the speculative `draft_ids`, which are not kept."""
        for token in new_ids:
            self._state.add(token)
        self.num_output_tokens += len(new_ids)
        state = self._state.copy() if len(draft_ids) else self._state
        for token in draft_ids:
            state.add(token)
        return state


@functools.cache
def _load_environment() -> dict[str, str]:
    """Imports TILTLM_PLUGINS, once in each process, and returns the paths in TILTLM_ASSETS by name."""
    for module in filter(None, os.environ.get("TILTLM_PLUGINS", "").split(",")):
        import_plugin(module.strip())
    try:
        return TypeAdapter(dict[str, str]).validate_json(os.environ.get("TILTLM_ASSETS") or "{}")
    except ValueError:
        raise TiltError("""TILTLM_ASSETS must be JSON such as {"news": "news.safetensors"}""") from None


@functools.lru_cache(MAX_CACHED_ROWS)
def _validate_ppmi_context(path: str, context: tuple[str, ...], variants: bool) -> None:
    """Raises if the corpus lacks the PPMI control's topic words. Cached, since the scan blocks vLLM's front end."""
    if index := _load_index(path):
        match_context(index, context, variants)


@functools.cache
def _load_index(path: str) -> Corpus | None:
    """Loads a prebuilt corpus index. Returns None for raw text, which cannot be indexed without the tokenizer."""
    file = Path(path).expanduser()
    return Corpus.load(file) if is_safetensors(file) else None
