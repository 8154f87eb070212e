"""`tiltlm batch`"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import tiltlm
from tiltlm.cli.attribute_flags import SeveralAttributeFlags
from tiltlm.cli.flags import Chat, ControlFlags, EngineFlags, IgnoreTools, SamplingFlags, with_flag_groups
from tiltlm.cli.terminal import errors, printable, watching
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check
from tiltlm_engine.base.files import STDIN
from tiltlm_engine.base.tables import FORMATS

if TYPE_CHECKING:
    from tiltlm.batch.cluster import Cluster
    from tiltlm.batch.job import Local
    from tiltlm.batch.planning import Tally
    from tiltlm.batch.reading import Source


@dataclass
class JobFlags:
    format: Annotated[str | None, Option(help="jsonl, csv, tsv, parquet or lines. Default: by name.")] = None
    prompt_column: Annotated[str | None, Option(help="A table's column of prompts. Default: prompt.")] = None
    template: Annotated[str | None, Option(help='Make each prompt from columns, as in "Describe {name}".')] = None
    chat: Chat = False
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
    from tiltlm.batch.job import rereadable, run_job, started
    from tiltlm.batch.output import OutputFile, opened
    from tiltlm.batch.planning import Tally
    from tiltlm.batch.table import check_table, write_table

    if job.workers and not job.ray:
        raise TiltError("--workers needs --ray")
    if job.dry_run:
        output, job = STDIN, replace(job, table=None, ray=None)
    if not (output := output or (job.table and Path(f"{job.table}.jsonl"))):
        raise TiltError("give the output with -o OUT.jsonl or --table OUT.csv, or only check the input with --dry-run")
    aims = attribute.each()
    source = _source(path, job, tuple(aims))
    chat = source.prompting.is_chat
    defaults = {label: sampling.fields() | {"controls": steering.controls(aim, chat)} for label, aim in aims.items()}
    for fields in defaults.values():  # a bad flag is the user's mistake, not every row's
        tiltlm.Request.from_dict({**fields, "prompt": ""})

    with contextlib.ExitStack() as stack:
        records = stack.enter_context(opened(output, source, job.ordered, job.overwrite))
        if job.table:
            check_table(job.table, source, records)
        if records.earlier and records.earlier["format_version"] == 1:  # its rows must keep their numbers
            source = replace(source, trust_quotes=True)
        source = stack.enter_context(rereadable(source)) if records.earlier or job.table else source
        rows = started(source, job.limit)
        runner = stack.enter_context(_runner(engine, job, steering.plugin or []))
        for label, fields in defaults.items():
            dtype, fields["controls"] = runner.settle(fields["controls"], aims[label].fitted)
        if isinstance(records, OutputFile):
            model = {"model": engine.model, "revision": engine.revision, "dtype": dtype, "weights": engine.weights}
            prompting = {"template": job.template, "chat": chat or None, "system": job.system}
            by_label = None if "" in aims else [[label, fields["controls"]] for label, fields in defaults.items()]
            settings = {**model, **prompting, "defaults": next(iter(defaults.values())), "by_label": by_label}
            records.begin(settings, source.rows(), job.retry_failed)
        tally = Tally(job.limit and job.limit * len(aims))
        with _stopping(tally, output), watching(tally.state):
            run_job(source, rows, records, runner, defaults, tally, engine.model, engine.revision)
            if isinstance(records, OutputFile):
                if job.table:
                    write_table(job.table, source, records, job.limit)
                records.finish()

    failed = tally.failed + records.earlier_errors
    if job.dry_run:
        errors.print(f"{tally.rows:,} rows checked; {failed:,} would fail")
    else:
        errors.print(printable(f"{tally.summary()}; results are in {output}" + f" and {job.table}" * bool(job.table)))
        if failed:
            errors.print(f"{failed:,} of its records are errors; mend their rows, and add --retry-failed")
    raise typer.Exit(1 if failed else 0)


def _source(path: Path, job: JobFlags, labels: tuple[str, ...]) -> "Source":
    from tiltlm.batch.columns import Prompting
    from tiltlm.batch.reading import Source

    if path != STDIN and not path.exists():
        raise TiltError(f"{path} does not exist")
    kind = job.format and check("--format", job.format.lower(), Literal[FORMATS])
    prompting, since = Prompting(job.template, job.chat, job.system), None if path == STDIN else path.stat()
    return Source(path, kind, job.prompt_column, prompting, job.ignore_tools, labels, since)


@contextlib.contextmanager
def _runner(engine: EngineFlags, job: JobFlags, plugins: list[str]) -> Iterator["Local | Cluster"]:
    from tiltlm.batch.job import DryRun, Local

    if not job.ray:
        with engine.load() as loaded:
            yield DryRun(loaded) if job.dry_run else Local(loaded)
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
    kept = f"; the finished rows are in {output}, and the same command goes on from there" if output.is_file() else ""
    try:
        yield
    except KeyboardInterrupt:
        errors.print(printable(f"stopped after {tally.summary()}{kept}"))
        raise typer.Abort from None
    except (OSError, TiltError) as error:
        raise TiltError(f"stopped early: {error}{kept}") from None
