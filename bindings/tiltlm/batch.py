"""Batch files: requests in as JSON Lines, records out as they finish."""

import codecs
import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tiltlm.engine import Engine
from tiltlm_engine.controls import BiasControl, Control
from tiltlm_engine.errors import RequestError, TiltError
from tiltlm_engine.files import MAX_LINE, replacing
from tiltlm_engine.request import Request
from tiltlm_engine.results import Completion

FORMAT, FORMAT_VERSION = "tiltlm-batch", 1


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    tokens: int = 0


def open_lines(source: IO[bytes]) -> IO[str]:
    """Lines with any ending, a character for each byte. Each is decoded on its own, so that a bad one fails alone."""
    return io.TextIOWrapper(source, encoding="latin-1")


def run_batch(
    engine: Engine, source: IO[str], output: IO[str], defaults: Mapping[str, Any], report: Callable[[Tally], object]
) -> Tally:
    tally = Tally()
    for _, completions in engine._completed(read_requests(source, defaults)):
        output.write("".join(json.dumps(completion.to_dict()) + "\n" for completion in completions))
        output.flush()
        tally.rows += 1
        tally.failed += completions[0].error is not None
        tally.tokens += sum(len(completion.token_ids) for completion in completions)
        report(tally)
    return tally


def read_requests(source: IO[str], defaults: Mapping[str, Any]) -> Iterator[Request | Completion]:
    """A request for each row, or the failure of a row that is none. Blank lines are not rows."""
    seen: set[str | int] = set()
    for row, (number, line) in enumerate(_lines(source)):
        row_id: str | int = row
        try:
            fields = _parse(line)
            if isinstance(fields.get("id"), str | int):
                row_id = fields["id"]
            if row_id in seen:
                raise RequestError("id", f"the id {row_id!r} was used by an earlier row")
            seen.add(row_id)
            seed = {} if defaults.get("seed") is None else {"seed": row_seed(defaults["seed"], row_id)}
            given = {name: value for name, value in fields.items() if value is not None}
            yield Request.from_dict({**fields, **defaults, **seed, "id": row_id, **given})
        except RequestError as error:
            yield Completion(id=row_id, error=RequestError(error.field, f"line {number}: {error}", error.code))


def row_seed(seed: int, row_id: str | int) -> int:
    """A seed that follows from the job's and the row's id, so that a row's text does not depend on its place."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, row_id]).encode()).digest()[:6], "big")


def check_output(source: Path, output: Path, overwrite: bool) -> None:
    if not output.is_file():
        return
    if source.exists() and output.samefile(source):
        raise TiltError(f"{output} is the input; choose another output")
    if output.stat().st_size and not overwrite:
        raise TiltError(f"{output} already holds results; choose another output, or pass --overwrite")


def check_controls(engine: Engine, controls: Sequence[Control]) -> None:
    """Raise what these controls would raise for every row, such as a missing corpus."""
    fixed = [control for control in controls if not (isinstance(control, BiasControl) and control.reads_prompt)]
    if fixed:
        engine.cancel(engine.submit(Request([0], max_tokens=1, controls=fixed)))


def write_job_file(output: Path, job: Mapping[str, Any]) -> None:
    """Beside the output: its format version, and what made it."""
    fingerprint = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": fingerprint, "job": job}
    with replacing(output.with_name(output.name + ".job.json")) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _lines(source: IO[str]) -> Iterator[tuple[int, bytes | None]]:
    """The lines that are not blank, with their numbers. One past the limit is never held whole, and stands as None."""
    for number, line in enumerate(iter(lambda: source.readline(MAX_LINE + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_LINE:
            while line and not line.endswith("\n"):
                line = source.readline(MAX_LINE)
            yield number, None
        elif (content := line.encode("latin-1")).removeprefix(codecs.BOM_UTF8).strip():
            yield number, content


def _parse(line: bytes | None) -> dict[str, Any]:
    if line is None:
        raise RequestError(None, f"longer than the limit of {MAX_LINE >> 20} MiB", "too_long")
    if b"\0" in line:
        raise RequestError(None, "holds NUL bytes; save the file as UTF-8", "invalid_json")
    try:
        fields = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RequestError(None, "not UTF-8; save the file as UTF-8", "invalid_json") from None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RequestError(None, f"not JSON ({reason}); JSON Lines has one object a line", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError(None, 'not an object such as {"prompt": "The lake"}', "invalid_json")
    return fields
