"""What makes a job, or a row, the same as before; and the job file that records it."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tiltlm_engine.assets.corpus.opening import corpus_files
from tiltlm_engine.assets.registry import KINDS, SENTIMENT
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import is_safetensors, replacing, split_column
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
SETTINGS = "dtype", "weights", "revision", "by_label", "template", "chat", "system"  # which a resumed job must share
PROBES, PROBE_BYTES = 256, 1 << 14  # weights are too large to read whole
START_ANEW = "choose another output, or pass --overwrite"


def named_assets(controls: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each control that names a file, with the field that does. `controls` may be anything that a row holds."""
    for control in controls if isinstance(controls, list | tuple) else ():
        for kind in KINDS if isinstance(control, dict) else ():
            # A plug-in's field may be called "vector" and mean something else.
            if kind == "vector" and (control.get("type") != "steer" or control.get(kind) == SENTIMENT):
                continue
            if isinstance(control.get(kind), str) and control[kind] not in ("", "prompt"):
                yield control, kind


class Digests:
    """It reads each named file once."""

    def __init__(self) -> None:
        self._of_path = functools.lru_cache(1024)(_asset_digest)

    def of_assets(self, controls: Any) -> list[str | None]:
        return [self._of_path(control[kind]) for control, kind in named_assets(controls)]

    def of_row(self, fields: Mapping[str, Any]) -> str:
        unread = "id", "user", "safety_identifier", "prompt_cache_key"  # none of them changes a result
        given = {name: value for name, value in fields.items() if value is not None and name not in unread}
        return short_digest([given, self.of_assets(fields.get("controls"))])

    def job(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """As the job file holds it. `settings` has `model`, `defaults` and the `SETTINGS`."""
        given = {name: value for name, value in settings.items() if value is not None}
        assets = self.of_assets(given["defaults"].get("controls"))
        files = {"model_files": _model_digest(Path(given["model"])), "asset_files": assets}
        return json.loads(json.dumps({**given, "field_defaults": all_defaults(), **files}))


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def job_file(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def write_job(output: Path, job: Mapping[str, Any]) -> None:
    fingerprint = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": fingerprint, "job": job}
    with replacing(job_file(output)) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read_job(output: Path) -> dict[str, Any]:
    try:
        record = json.loads(job_file(output).read_bytes())
        version, job = record["format_version"], record["job"]
        if version in (1, FORMAT_VERSION):
            recorded: Any = VERSION_1_DEFAULTS if version == 1 else job["field_defaults"]
            settings = {"defaults": dict(job["defaults"]), "field_defaults": {x: dict(y) for x, y in recorded.items()}}
            return {"model": job["model"], "dtype": job["dtype"], **job, **settings, "format_version": version}
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        message = f"{output} is not empty, and no readable {job_file(output).name} says what made it; {START_ANEW}"
        raise TiltError(message) from None
    raise TiltError(f"{job_file(output)} has format version {version}; upgrade tiltlm to resume it")


def check_same_job(output: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """A folder's model is known by its files, wherever it now lies."""
    by_files = old.get("model_files") and new["model_files"]
    names = [*SETTINGS, *old["defaults"], *new["defaults"]]
    if not by_files or by_files != old["model_files"]:
        names.insert(0, "model")
    was, now = {**old, **old["defaults"]}, {**new, **new["defaults"]}
    changes = [f"{x} {json.dumps(was.get(x))}, not {json.dumps(now.get(x))}" for x in names if was.get(x) != now.get(x)]
    if by_files and by_files != old["model_files"]:
        changes.append("a model whose files differ")
    if old.get("asset_files", new["asset_files"]) != new["asset_files"]:
        changes.append("a corpus, head, lexicon or vector whose content differs")
    if changes:
        raise TiltError(f"{output} was made with {changes[0]}; run it as before, {START_ANEW}")


def _asset_digest(name: str) -> str | None:
    digest = hashlib.sha256()
    try:
        for file in filter(Path.is_file, corpus_files([split_column(Path(name).expanduser())[0]])[0]):
            with file.open("rb") as content:
                if is_safetensors(file):  # its header's order changes from one save to the next
                    content.seek(8 + int.from_bytes(content.read(8), "little"))
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except (OSError, ValueError, RuntimeError):  # the row that names it will say so
        return None
    return digest.hexdigest()[:16]


def _model_digest(folder: Path) -> str | None:
    files = sorted({file for pattern in MODEL_FILES for file in folder.glob(pattern) if file.is_file()})
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as content:
            for offset in range(0, size, max(size // PROBES, PROBE_BYTES)):
                content.seek(offset)
                digest.update(content.read(PROBE_BYTES))
    return digest.hexdigest()[:16] if files else None
