"""Presets: a system prompt, controls and sampling settings in a file, which requests take as their defaults."""

import contextlib
import dataclasses
import difflib
import functools
import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiltlm.batch.digests import asset_references, copy_control, load_traits
from tiltlm.engine import Engine, core_of
from tiltlm_engine.assets.classifier import Classifiers
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.assets.vectors.sae import sae_files
from tiltlm_engine.base.errors import RequestError, TiltError, preview
from tiltlm_engine.base.fields import Items, Text, check
from tiltlm_engine.base.files import open_input, read_text, split_column
from tiltlm_engine.controls.base import as_control, reads_prompt
from tiltlm_engine.controls.judge import JudgeControl, MissingLabel
from tiltlm_engine.requests.request import MAX_CONTROLS, Request, ServingLimits

MAX_PRESETS = 1024
PER_REQUEST_FIELDS = {"prompt", "messages", "id", "metadata", "cache_salt"}
FIELDS = {"system", *(field.name for field in dataclasses.fields(Request))} - PER_REQUEST_FIELDS
CHAT_FIELDS = "system", "tools", "chat_template_kwargs", "reasoning_effort"  # they act through the chat template
FOLDER_KINDS = "corpus", "classifier"  # which may be folders
FindAsset = Callable[[str, str | Path], Any]  # (kind, registered name or path) -> the loaded asset


@dataclass(frozen=True)
class Preset:
    """Defaults for requests. `fields` are `system`, and a `Request`'s controls and settings. `path` is its file."""

    fields: Mapping[str, Any]
    path: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", {name: value for name, value in self.fields.items() if value is not None})
        with self._errors():
            for name in (name for name in self.fields if name not in FIELDS):
                hint = "".join(f"; did you mean {x!r}?" for x in difflib.get_close_matches(name.lower(), FIELDS, 1))
                raise RequestError(name, f"a preset has no such field{hint}")
            check("system", self.system, Text | None)
            controls = check("controls", self.fields.get("controls", ()), Items[Any], max_length=MAX_CONTROLS)
        for index, control in enumerate(controls):
            with self._errors(index):
                as_control(control)
        with self._errors():
            self._smallest_request(self.fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Preset":
        """Reads a TOML or JSON file. A mistake raises `TiltError`, which names the file and the field."""
        path = Path(os.path.expanduser(path)).absolute()
        with open_input(path) as raw:
            fields = _parse(read_text(raw), path.suffix.lower())
        return cls(fields, path)

    @property
    def system(self) -> str | None:
        """The system turn of each chat that has none of its own."""
        return self.fields.get("system")

    @property
    def needs_chat(self) -> bool:
        """Whether it has a system prompt or tools, which a plain prompt cannot carry."""
        return bool(self.system or self.fields.get("tools"))

    @functools.cached_property
    def controls(self) -> list[Any]:
        """The controls, in which each file that lies where the preset says has its absolute path."""
        return self._controls_with(lambda kind, source: str(source))

    def apply(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a request's fields with the preset's added. Its own win, and its controls follow the preset's.

        The system prompt opens a chat that begins with no system turn. A plain prompt gets none.
        """
        own = {name: value for name, value in fields.items() if value is not None}
        merged = {name: value for name, value in self.fields.items() if name != "system"} | own
        if self.controls and isinstance(added := own.get("controls", ()), list | tuple):
            merged["controls"] = [*self.controls, *added]
        if self.system and lacks_system_turn(own.get("messages")):
            merged["messages"] = [{"role": "system", "content": self.system}, *own["messages"]]
        return merged

    def with_assets(self, find: FindAsset) -> "Preset":
        """Returns a copy whose controls hold their corpora, heads, lexicons and vectors, loaded by `find`."""
        return replace(self, fields={**self.fields, "controls": self._controls_with(find)})

    def checked(self, engine: Engine, find: FindAsset | None = None) -> "Preset":
        """Returns a copy with its files loaded and its controls built, or raises if this engine would refuse it.

        Biases are computed and constraints compiled on the way, so the first request finds them in the caches.
        """
        core = core_of(engine)
        controls = [
            as_control(x) for x in self.with_assets(find or asset_finder(core.assets, core.classifiers)).controls
        ]

        def prepare(fields: Mapping[str, Any]) -> None:
            with contextlib.suppress(MissingLabel):  # which a request's own controls may give
                core.prepare(self._smallest_request(fields), ServingLimits(names_only=True))

        fixed = [control for control in controls if not reads_prompt(control)]  # the others need a real prompt
        # A judge comes last, and with the others, since it may take its label from them.
        for index, control in sorted(enumerate(controls), key=lambda pair: isinstance(pair[1], JudgeControl)):
            with self._errors(index):
                load_traits([control], core.assets)
                alone = [control] if control in fixed else []
                prepare({"controls": fixed if isinstance(control, JudgeControl) else alone})
        for name in filter(self.fields.get, (*CHAT_FIELDS, "response_format")):  # whose errors name other fields
            with self._errors(blame=name):
                prepare({name: self.fields[name], "tool_choice": "none" if name == "tools" else None})
        with self._errors():
            prepare({**self.fields, "controls": fixed} | ({} if fixed == controls else {"lift": False}))
        return replace(self, fields={**self.fields, "controls": controls})

    def _controls_with(self, find: FindAsset) -> list[Any]:
        """Returns copies of the controls, with `find`'s result in place of each file or name."""
        controls = list(map(copy_control, self.fields.get("controls", ())))
        for index, control in enumerate(controls):
            for part, kind in asset_references([control]):
                path = (self.path.parent if self.path else Path.cwd()) / os.path.expanduser(part[kind])
                source = split_column(path)[0]
                is_file = (
                    os.path.exists(source) if kind in FOLDER_KINDS else os.path.isfile(source) or sae_files(source)
                )
                with self._errors(index):
                    try:
                        part[kind] = find(kind, path if is_file else part[kind])
                    except (OSError, ValueError) as error:
                        cause = error if is_file else f"there is no file {path}, and {error}"
                        raise RequestError(kind if part is control else f"when.{kind}", str(cause)) from None
        return controls

    @staticmethod
    def _smallest_request(fields: Mapping[str, Any]) -> Request:
        """Returns the smallest request that has these fields of a preset."""
        given = {name: value for name, value in fields.items() if name != "system" and value is not None}
        turns = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
        is_chat = any(map(fields.get, CHAT_FIELDS))
        prompt: dict = {"messages": [*turns, {"role": "user", "content": "Hi"}]} if is_chat else {"prompt": "Hi"}
        shortest = given["min_tokens"] if type(given.get("min_tokens")) is int else 1
        return Request.from_dict({"max_tokens": max(shortest, 1), **given, **prompt})

    @contextlib.contextmanager
    def _errors(self, index: int | None = None, blame: str | None = None) -> Iterator[None]:
        """Puts the file and the field before a request's error. `index` is that of the control that is at fault."""
        try:
            yield
        except RequestError as error:
            field = blame or error.field
            if index is not None:
                field = f"controls[{index}]" + (f".{field}" if field not in (None, "controls") else "")
            message = error.message if error.message.startswith(f"{field} ") else f"{field}: {error}"
            raise RequestError(field, f"{self.path or 'the preset'}: {message}", error.code) from None


class Presets(Mapping[str, Preset]):
    """Named presets, each checked against one engine. Any thread may read them, even during a reload."""

    def __init__(self, sources: Mapping[str, Preset | str | os.PathLike[str]], engine: Engine) -> None:
        """`sources` has a preset or its file for each name. The first one with a mistake raises `TiltError`."""
        self._engine, self._sources = engine, load_presets(sources)
        find = asset_finder(core_of(engine).assets, core_of(engine).classifiers)
        self._checked = {name: preset.checked(engine, find) for name, preset in self._sources.items()}

    def reload(self) -> list[TiltError]:
        """Reads the presets and their files again. Returns the error of each one that stays as it was."""
        core, errors = core_of(self._engine), []
        find = asset_finder(core.assets, core.classifiers)
        for name, source in self._sources.items():
            try:
                self._checked[name] = (Preset.load(source.path) if source.path else source).checked(self._engine, find)
            except TiltError as error:
                errors.append(error)
        return errors

    def __getitem__(self, name: str) -> Preset:
        return self._checked[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checked)

    def __len__(self) -> int:
        return len(self._checked)


def load_presets(sources: Mapping[str, Preset | str | os.PathLike[str]]) -> dict[str, Preset]:
    """Reads those that are files, and checks what needs no model."""
    if len(sources) > MAX_PRESETS:
        raise TiltError(f"there are {len(sources):,} presets; the limit is {MAX_PRESETS:,}")
    for name in sources:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise TiltError(f"{name!r} cannot be a preset's name")
    return {name: x if isinstance(x, Preset) else Preset.load(x) for name, x in sources.items()}


def asset_finder(assets: Assets, classifiers: Classifiers | None) -> FindAsset:
    """Returns a function that opens a `Path` once, whatever `allow_paths` says, and looks text up as a name.

    A classifier's name may be one on Hugging Face. With no `classifiers`, it stays a name.
    """
    named = assets.without_paths()

    @functools.cache
    def find(kind: str, source: str | Path) -> Any:
        if kind == "classifier":
            return classifiers.find(source, may_load=True) if classifiers else str(source)
        return assets._open(kind, source) if isinstance(source, Path) else named.find(kind, source)  # noqa: SLF001

    return find


def lacks_system_turn(messages: Any) -> bool:
    """Returns whether `messages`, which may be any JSON value, is a chat that opens with no system turn."""
    first = messages[0] if isinstance(messages, list | tuple) and messages else None
    return isinstance(first, Mapping) and first.get("role") != "system"


def _parse(text: str, suffix: str) -> dict[str, Any]:
    if "\0" in text or not text.strip():
        raise TiltError("it is not UTF-8 text; save it as UTF-8" if text.strip() else "it is empty")
    is_json = suffix == ".json" or text.lstrip().startswith("{")  # which no TOML does
    try:  # TOML passes through JSON, which makes its dates text
        fields = json.loads(
            text if is_json else json.dumps(tomllib.loads(text), default=str), object_pairs_hook=_unique
        )
    except (ValueError, RecursionError) as error:
        raise TiltError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(fields, dict):
        raise TiltError('it must be one object, such as {"temperature": 0.7}')
    return fields


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key, of which `json` would silently keep the last."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{preview([name])} is given twice")
        fields[name] = value
    return fields
