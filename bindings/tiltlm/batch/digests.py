"""Digests of a batch job's rows, assets and model, and the job file that lets a resumed job detect changes."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tiltlm_engine.assets.corpus.loader import corpus_files
from tiltlm_engine.assets.registry import KINDS, Assets
from tiltlm_engine.assets.traits import is_trait_in_request
from tiltlm_engine.assets.vectors.sae import sae_files
from tiltlm_engine.base.errors import TiltError, truncate
from tiltlm_engine.base.files import atomic_write, is_safetensors, json_digest, split_column
from tiltlm_engine.controls.builtin import Probe, Steer
from tiltlm_engine.models.loader.gguf.file import part_names
from tiltlm_engine.requests.request import all_defaults

FORMAT, FORMAT_VERSION = "tiltlm-batch", 2
# Version 1 recorded no `field_defaults`. These are the ones that have changed since.
VERSION_1_DEFAULTS = {"niwf:log": {"strength": 1.0}, "pplm:bag": {"window_side": "recent"}}
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer*",
    "chat_template*",
    "*.safetensors",
    "*.bin",
)
# These must match to resume.
SETTINGS = "dtype", "weights", "kv_cache_dtype", "revision", "by_label", "template", "chat", "system", "unique"
NUM_CHUNKS, CHUNK_BYTES = 256, 1 << 14  # sampled from each of a model's files
RESTART_HINT = "choose another output, or pass --overwrite"


def asset_references(controls: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields (control, field name) for each asset's path and classifier's name in `controls`, any JSON value."""
    for control in controls if isinstance(controls, list | tuple) else ():
        if not isinstance(control, dict):
            continue
        if control.get("type") == "verify" and isinstance(control.get("classifier"), str) and control["classifier"]:
            yield control, "classifier"
        has_probe = control.get("type") == "steer" and isinstance(control.get("when"), dict)
        for part, kind in itertools.product([control, control["when"]] if has_probe else [control], KINDS):
            # A plug-in's field may be called "vector" and mean something else.
            if kind == "vector" and (
                control.get("type") not in ("steer", "probe") or is_trait_in_request(part.get(kind))
            ):
                continue
            if isinstance(part.get(kind), str) and part[kind] not in ("", "prompt"):
                yield part, kind


def load_traits(controls: Iterable[Any], assets: Assets) -> None:
    """Loads the traits that these controls name. A request that may open no file can then use them."""
    for control in controls:
        if isinstance(control, Steer | Probe):
            if is_trait_in_request(control.vector):
                assets.trait(str(control.vector))
            load_traits([getattr(control, "when", None)], assets)


def copy_control(control: Any) -> Any:
    """Copies a JSON control, so that what `asset_references` yields can be changed. Loaded assets are not copied."""
    if not isinstance(control, Mapping):
        return control
    return {name: dict(x) if name == "when" and isinstance(x, Mapping) else x for name, x in control.items()}


class Digests:
    """Computes digests of rows and jobs that cover the files which they name. Each file is read once."""

    def __init__(self) -> None:
        self._cached_file_digest = functools.lru_cache(1024)(_asset_digest)

    def for_assets(self, controls: Any) -> list[str | None]:
        """Returns a digest of each file that the controls name, or None where it cannot be read."""
        return [self._cached_file_digest(kind, control[kind]) for control, kind in asset_references(controls)]

    def for_row(self, fields: Mapping[str, Any]) -> str:
        """Returns a digest of a row's request fields and of the files that its controls name."""
        ignored = "id", "user", "safety_identifier", "prompt_cache_key"  # none of them changes a result
        relevant = {name: value for name, value in fields.items() if value is not None and name not in ignored}
        return short_digest([relevant, self.for_assets(fields.get("controls"))])

    def describe_job(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the job file stores: the settings, this release's defaults, and model and asset digests."""
        job = {name: value for name, value in settings.items() if value is not None}
        assets = self.for_assets(job["defaults"].get("controls"))
        files = {"model_files": _model_digest(Path(job["model"])), "asset_files": assets}
        if preset := job.get("preset"):  # with its paths as they are written, so that its folder may move
            job |= {"preset": dict(preset.fields), "preset_files": self.for_assets(preset.controls)}
        return json.loads(json.dumps({**job, "field_defaults": all_defaults(), **files}))


def short_digest(value: Any) -> str:
    return json_digest(value)[:16]


def job_file_path(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def write_job(output: Path, job: Mapping[str, Any]) -> None:
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": json_digest(job), "job": job}
    with atomic_write(job_file_path(output)) as temp_path:
        temp_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read_job(output: Path) -> dict[str, Any]:
    """Returns the settings of the job that wrote `output`, from the job file beside it, in either format version."""
    try:
        record = json.loads(job_file_path(output).read_bytes())
        version, job = record["format_version"], record["job"]
        if version in (1, FORMAT_VERSION):
            recorded: Any = VERSION_1_DEFAULTS if version == 1 else job["field_defaults"]
            field_defaults = {key: dict(values) for key, values in recorded.items()}
            settings = {"defaults": dict(job["defaults"]), "field_defaults": field_defaults}
            return {"model": job["model"], "dtype": job["dtype"], **job, **settings, "format_version": version}
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        message = (
            f"{output} is not empty, and no readable {job_file_path(output).name} says what made it; {RESTART_HINT}"
        )
        raise TiltError(message) from None
    raise TiltError(f"{job_file_path(output)} has format version {version}; upgrade tiltlm to resume it")


def predates_tools(job: Mapping[str, Any]) -> bool:
    """Returns whether a job file is from a release whose requests had no fields for tools and reasoning."""
    return "parallel_tool_calls" not in job["field_defaults"].get("request", {})


def earlier_sentiment_method(output: Path) -> str | None:
    """Returns what --sentiment alone meant in the job that wrote `output`, if that was before it meant a vector."""
    with contextlib.suppress(TiltError, TypeError, LookupError):  # opening the output reports a bad job file
        if output.is_file() and output.stat().st_size and "verify" not in (job := read_job(output))["field_defaults"]:
            types = [control["type"] for control in job["defaults"]["controls"]]
            return next((method for method in ("lookahead", "valence") if method in types), None)
    return None


def check_same_job(output: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Raises if the jobs' settings, model or assets differ. A local model is compared by its files, so it may move."""
    model_digest = old.get("model_files") and new["model_files"]
    names = [*SETTINGS, *old["defaults"], *new["defaults"]]
    if not model_digest or model_digest != old["model_files"]:
        names.insert(0, "model")
    old_preset, new_preset = (
        {f"a preset's {name}": x for name, x in job.get("preset", {}).items()} for job in (old, new)
    )
    was, now = {**old, **old["defaults"], **old_preset}, {**new, **new["defaults"], **new_preset}
    if changed := [name for name in (*old_preset, *new_preset, *names) if was.get(name) != now.get(name)]:
        values = (truncate(json.dumps(x.get(changed[0])), 300) for x in (was, now))  # a vector may be inline
        change = f"{changed[0]} " + ", not ".join(values)
    elif model_digest and model_digest != old["model_files"]:
        change = "a model whose files differ"
    elif old.get("asset_files", new["asset_files"]) != new["asset_files"]:
        change = "a corpus, head, lexicon, vector or classifier whose content differs"
    elif old.get("preset_files", []) != new.get("preset_files", []):
        change = "a preset that names a file whose content differs"
    else:
        return
    raise TiltError(f"{output} was made with {change}; run it as before, {RESTART_HINT}")


def _asset_digest(kind: str, path: str) -> str | None:
    digest = hashlib.sha256()
    try:
        if kind == "classifier":
            return _model_digest(Path(path).expanduser())
        source = split_column(Path(path).expanduser())[0]
        for file in filter(Path.is_file, sae_files(source) or corpus_files([source])[0]):
            with file.open("rb") as content:
                if is_safetensors(file):  # its header's order changes from one save to the next
                    content.seek(8 + int.from_bytes(content.read(8), "little"))
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except (OSError, ValueError, RuntimeError):  # the row that names it reports the error
        return None
    return digest.hexdigest()[:16]


def _model_digest(model: Path) -> str | None:
    """Hashes evenly spaced chunks of a local model's files, too large to read whole. None if it has no files."""
    in_folder = (file for pattern in MODEL_FILES for file in model.glob(pattern))
    files = sorted(filter(Path.is_file, {*in_folder, *map(Path, part_names(model))}))
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as content:
            for offset in range(0, size, max(size // NUM_CHUNKS, CHUNK_BYTES)):
                content.seek(offset)
                digest.update(content.read(CHUNK_BYTES))
    return digest.hexdigest()[:16] if files else None
