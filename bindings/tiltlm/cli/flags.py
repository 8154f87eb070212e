"""The flags that several commands share, as dataclasses of engine arguments or sampling fields, and typer helpers."""

import functools
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, is_dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tiltlm
from tiltlm.args import EngineArgs
from tiltlm.figures import is_figure
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import defaults, json_schemas
from tiltlm_engine.base.files import check_output, open_input, read_text
from tiltlm_engine.requests.sampling_params import SamplingParams

DEFAULT_MODEL = "openai-community/gpt2"
FLAG_TYPES = {"boolean": bool, "integer": int, "number": float}  # by JSON Schema type; any other is a string
FLAG_ALIASES = {"n": ("-n", "--n"), "stop_token_ids": ("--stop-token-id", "--stop-token-ids")}
PLOT_TYPES = ".png", ".svg", ".pdf"
Model = Annotated[str, Option("--model", "-m", help="A name on Hugging Face, a folder, x.gguf or repo:x.gguf.")]
Revision = Annotated[str | None, Option(help="The model's commit, tag or branch on Hugging Face.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: CUDA if there is one.")]
Plugins = Annotated[list[str] | None, Option(metavar="MODULE", help="A module or .py file with controls.")]
IgnoreTools = Annotated[bool, Option("--ignore-tools", help="Answer a chat as if it offered no tools.")]
Chat = Annotated[bool, Option("--chat", help="Make each prompt a user's turn.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command so that each dataclass parameter becomes one flag per field, and is passed as one object."""
    params = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {param.name: param.annotation for param in params if is_dataclass(param.annotation)}
    flat = [param for param in params if param.name not in groups]
    flat += [param for group in groups.values() for param in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field: flags.pop(field) for field in inspect.signature(group).parameters})
        command(**flags)

    run.__signature__ = inspect.Signature([param.replace(kind=param.KEYWORD_ONLY) for param in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {param.name: param.annotation for param in flat}
    return run


def flags_from_fields(*classes: type, skip: Collection[str] = ()) -> Any:
    """Returns a dataclass with a flag per declared field. Unset flags are None, or True if they are on by default."""
    fields = [
        _flag_field(name, schema, {key: values[name] for key, values in defaults(cls).items() if name in values})
        for cls in classes
        for name, schema in json_schemas(cls).items()
        if name not in skip
    ]
    return make_dataclass("Flags", fields, kw_only=True)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _flag_field(name: str, schema: dict[str, Any], default_by_variant: dict[str, Any]) -> tuple[str, Any, bool | None]:
    """Returns the (name, annotation, default) of a field's flag, with help text from its JSON Schema."""
    flag_type: Any = FLAG_TYPES.get(schema.get("items", schema).get("type"), str)
    help_text, default = schema["description"].replace("`", "") + ".", next(iter(default_by_variant.values()), None)
    if "items" in schema:
        flag_type, help_text = list[flag_type], f"{help_text} Repeatable."
    elif default is not None and flag_type is not bool:
        # A default may depend on the variant of a method, as in "10 with a head, 3 with a bag" for PPLM's iterations.
        listed = ", ".join(f"{value} with a {variant}" for variant, value in default_by_variant.items())
        help_text += f" Default: {listed if len(set(default_by_variant.values())) > 1 else default}."
    names = FLAG_ALIASES.get(name, [flag_name(name)] if default is False else [])
    metavar = "JSON" if schema.get("type") == "object" else "|".join(schema.get("enum", ())) or None
    flag_default = True if default is True else None  # None means not given; a switch that is on by default shows so
    return name, Annotated[flag_type | None, Option(*names, help=help_text, metavar=metavar)], flag_default


_EngineArgFlags: Any = flags_from_fields(EngineArgs, skip=["allow_paths"])
_SamplingParamFlags: Any = flags_from_fields(SamplingParams)


@dataclass
class EngineFlags(_EngineArgFlags):
    model: Model = DEFAULT_MODEL
    revision: Revision = None

    def load(self) -> "tiltlm.Engine":
        hide_hf_bars()
        return tiltlm.Engine(**vars(self))


@dataclass
class SamplingFlags(_SamplingParamFlags):
    response_format: Annotated[str | None, Option(metavar="JSON", help='As OpenAI\'s: {"type": "json_object"}.')] = None
    tools: Annotated[
        str | None, Option(metavar="FILE|JSON", help="A list of tools in OpenAI's shape. It implies --chat.")
    ] = None
    tool_choice: Annotated[str | None, Option(help="none, auto, required, a function's name, or JSON.")] = None

    def request_fields(self) -> dict[str, Any]:
        """Returns the given flags as a request's fields. A file is inlined, so that a batch job detects a change."""
        fields = drop_none(vars(self))
        json_fields: list[str] = [name for name in ("chat_template_kwargs", "response_format") if name in fields]
        if self.tools is not None:
            fields["tools"] = _read_tools(self.tools)
        if self.tool_choice and self.tool_choice.lstrip().startswith("{"):
            json_fields.append("tool_choice")
        elif self.tool_choice not in (None, "none", "auto", "required"):
            fields["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        return fields | {name: parse_json_flag(name, fields[name]) for name in json_fields}


def _read_tools(entry: str) -> Any:
    """Returns the tools in a --tools entry, which is JSON or names a file of it. One tool counts as a list of one."""
    if entry.lstrip().startswith(("[", "{")):
        tools = parse_json_flag("tools", entry)
    else:
        with open_input(Path(entry)) as raw:
            text = read_text(raw)
            try:
                tools = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise TiltError(f"it is not valid JSON: {error}") from None
    return [tools] if isinstance(tools, dict) else tools


def prompt_field(text: str, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}


def hide_hf_bars() -> None:
    """Turns off transformers' progress bars, unless standard error is a terminal."""
    from transformers.utils import logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def check_plot(path: Path | None) -> None:
    if path and (path.suffix.lower() not in PLOT_TYPES or not path.parent.is_dir()):
        raise TiltError(f"--plot needs a {', '.join(PLOT_TYPES)} file in a folder that exists, not {path}")
    if path and not importlib.util.find_spec("matplotlib"):
        raise TiltError("--plot needs matplotlib; install tiltlm with its `eval` extra")
    if path:
        check_output(path, "an image", is_figure)


def parse_renames(entries: list[str] | None) -> dict[str, str]:
    """Parses --rename's OLD=NEW entries into a dict, with the old names in lower case."""
    parts = [entry.partition("=") for entry in entries or ()]
    if not all(old and new for old, _, new in parts):
        raise TiltError(f"--rename takes OLD=NEW, not {entries}")
    return {old.lower(): new for old, _, new in parts}


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def parse_json_flag(field: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise TiltError(f"{flag_name(field)} {text!r} is not JSON: {error}") from None
