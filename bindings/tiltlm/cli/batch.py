"""`tiltlm batch`"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from tiltlm.cli.attribute_flags import AttributeFlags, SeveralAttributeFlags
from tiltlm.cli.flags import ControlFlags, EngineFlags, IgnoreTools, SamplingFlags, given_flags, with_flag_groups
from tiltlm.cli.terminal import errors, printable, watching
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import STDIN

if TYPE_CHECKING:
    from tiltlm.batch.job import Runner
    from tiltlm.batch.progress import Tally
    from tiltlm.batch.reading import Source

GO_ON = "the same command goes on from there"


@dataclass
class JobFlags:
    format: Annotated[str | None, Option(help="jsonl, csv, tsv, parquet or lines. Default: by name.")] = None
    prompt_column: Annotated[str | None, Option(help="A table's column of prompts. Default: prompt.")] = None
    template: Annotated[str | None, Option(help='Make each prompt from columns, as in "Describe {name}".')] = None
    chat: Annotated[bool, Option("--chat", help="Make each prompt a user's turn.")] = False
    system: Annotated[str | None, Option(help="A system turn before each chat. It implies --chat.")] = None
    ignore_tools: IgnoreTools = False
    table: Annotated[Path | None, Option(help="Also write the input with its texts: .csv, .tsv or .parquet.")] = None
    limit: Annotated[int | None, Option(min=1, help="Take only so many rows from the top.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the rows' errors, and generate nothing.")] = False
    ordered: Annotated[bool, Option("--ordered", help="Leave the records in the input's order.")] = False
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows that failed before again.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Drop the output's records, and start anew.")] = False
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray; with no address, a local one.")] = None
    workers: Annotated[int | None, Option(min=1, help="Engines on Ray. Default: one a GPU, or 4 cores.")] = None


def with_ray_address(arguments: list[str]) -> list[str]:
    """The parser has no flags whose value is optional, so a bare --ray gets its own here."""
    followers = [*arguments[1:], ""]
    bare = (not re.fullmatch(r"auto|local|.*://.+|[^-].*:\d+", x) or os.path.exists(x) for x in followers)
    return ["--ray=local" if x == "--ray" and alone else x for x, alone in zip(arguments, bare, strict=True)]


@with_flag_groups
def batch(
    path: Annotated[Path, Argument(metavar="IN", help="JSON, CSV, TSV, Parquet or a prompt a line; - is stdin.")],
    steering: ControlFlags,
    attribute: SeveralAttributeFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    job: JobFlags,
    output: Annotated[Path | None, Option("--output", "-o", help="JSON Lines, one record a sample.")] = None,
) -> None:
    """Run a file of requests, or resume one. Flags set defaults that a row can override."""
    from tiltlm.batch import identity
    from tiltlm.batch.job import rereadable, run_job, started
    from tiltlm.batch.output import OutputFile, opened
    from tiltlm.batch.progress import Tally
    from tiltlm.batch.table import check_table, is_jobs_own, write_table

    aims = attribute.each()
    source = replace(_source(path, job), labels=tuple(aims))
    defaults = {label: _defaults(sampling, steering, aim, source.prompting.is_chat) for label, aim in aims.items()}
    if job.dry_run:
        raise typer.Exit(_dry_run(source, defaults, aims, engine, job.limit))
    if job.table:
        check_table(job.table, source, output := output or job.table.with_name(job.table.name + ".jsonl"))
    if output is None:
        raise TiltError("give the output with -o OUT.jsonl or --table OUT.csv, or only check the input with --dry-run")

    digests = identity.Digests()
    with contextlib.ExitStack() as stack:
        records = stack.enter_context(opened(output, source, digests, job.ordered, job.overwrite))
        if job.table:
            if not isinstance(records, OutputFile):
                raise TiltError("--table is made from the output, so that must be a file")
            if job.table.exists() and not (job.overwrite or records.earlier and is_jobs_own(job.table, output)):
                raise TiltError(
                    f"{job.table} exists, and is not this job's, or was edited; move it, or name another table"
                )
            records.tracks_rows = True
        source = stack.enter_context(rereadable(source)) if records.earlier or job.table else source
        rows = started(source, job.limit)
        runner = stack.enter_context(_runner(engine, job, steering.plugin or []))
        dtype = _settle(runner, defaults, aims)
        described = digests.job(engine.model, dtype, next(iter(defaults.values())), engine.weights)
        by_label = None if "" in aims else json.loads(json.dumps([[x, y["controls"]] for x, y in defaults.items()]))
        described |= source.prompting.given() | given_flags({"revision": engine.revision, "by_label": by_label})
        records.begin(described, source.rows(), job.retry_failed)
        tally = Tally(job.limit and job.limit * len(aims))
        with _stopping(tally, output), watching(lambda: (tally.outlook(), tally.earlier + tally.rows, tally.total)):
            run_job(source, rows, records, runner, defaults, tally, engine.model, engine.revision)
            if job.table and isinstance(records, OutputFile):
                write_table(job.table, output, source, job.limit, records.by_row)
            records.finish()

    failed = tally.failed + records.earlier_errors
    errors.print(printable(f"{tally.summary()}; results are in {output}" + f" and {job.table}" * bool(job.table)))
    if failed:
        errors.print(f"{failed:,} of its records are errors; mend their rows, and add --retry-failed")
    raise typer.Exit(1 if failed else 0)


def _source(path: Path, job: JobFlags) -> "Source":
    from tiltlm.batch.prompting import Prompting
    from tiltlm.batch.reading import Source
    from tiltlm_engine.base.fields import check
    from tiltlm_engine.base.tables import FORMATS

    if path != STDIN and not path.exists():
        raise TiltError(f"{path} does not exist")
    if job.workers and not job.ray:
        raise TiltError("--workers needs --ray")
    kind = job.format and check("--format", job.format.lower(), Literal[FORMATS])
    prompting = Prompting(job.template, job.chat, job.system)
    since = None if path == STDIN else path.stat()
    return Source(path, kind, job.prompt_column, prompting=prompting, ignore_tools=job.ignore_tools, since=since)


def _defaults(sampling: SamplingFlags, steering: ControlFlags, attribute: AttributeFlags, chat: bool) -> dict[str, Any]:
    from tiltlm_engine.requests.request import Request

    defaults = {**sampling.fields(), "controls": steering.controls(attribute, chat)}
    Request.from_dict({**defaults, "prompt": ""})  # a bad flag is the user's mistake, not every row's
    return defaults


def _settle(runner: "Runner", defaults: dict[str, Any], aims: dict[str, AttributeFlags]) -> str:
    """Fits each label's controls to the model, and gives its dtype."""
    for label, fields in defaults.items():
        dtype, fields["controls"] = runner.settle(fields["controls"], aims[label].fitted)
    return dtype


def _dry_run(
    source: "Source", defaults: dict[str, Any], aims: dict[str, AttributeFlags], engine: EngineFlags, limit: int | None
) -> int:
    from tiltlm.batch.job import check_rows, started
    from tiltlm.batch.local import Local
    from tiltlm.batch.progress import Tally

    rows, tally = started(source, limit), Tally()
    with engine.load() as loaded, watching(lambda: (f"{tally.rows:,} rows checked", tally.rows, limit)):
        _settle(Local(loaded), defaults, aims)
        for record in check_rows(rows, Local(loaded), defaults, tally):
            print(json.dumps(record))
    errors.print(f"{tally.rows:,} rows checked; {tally.failed:,} would fail")
    return 1 if tally.failed else 0


@contextlib.contextmanager
def _runner(engine: EngineFlags, job: JobFlags, plugins: list[str]) -> Iterator["Runner"]:
    from tiltlm.batch.local import Local

    if not job.ray:
        with engine.load() as loaded:
            yield Local(loaded)
        return
    if job.ray == "local":  # keeps it on loopback, on Linux too; Ray reads this as it is imported
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        from tiltlm.batch.cluster import Cluster, connected
    except ModuleNotFoundError as error:
        raise TiltError(f"--ray needs {error.name}; install tiltlm with its `ray` extra") from None
    with connected(job.ray):
        yield Cluster(dict(vars(engine)), plugins, job.workers)


@contextlib.contextmanager
def _stopping(tally: "Tally", output: Path) -> Iterator[None]:
    kept = f"the finished rows are in {output}" + f", and {GO_ON}" * output.is_file()
    try:
        yield
    except KeyboardInterrupt:
        errors.print(printable(f"stopped after {tally.summary()}; {kept}"))
        raise typer.Abort from None
    except (OSError, TiltError) as error:
        raise TiltError(f"stopped early: {error}; {kept}") from None
