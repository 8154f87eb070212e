"""The `tiltlm batch` command: runs or resumes a file of requests, locally or on Ray."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import tiltlm
from tiltlm.cli.control_flags import ControlFlags, MultiLabelFlags, PresetFile
from tiltlm.cli.flags import Chat, EngineFlags, IgnoreTools, SamplingFlags, drop_none, with_flag_groups
from tiltlm.cli.terminal import errors, printable, show_progress
from tiltlm.cli.verify_flags import VerifyFlags
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check
from tiltlm_engine.base.files import STDIN
from tiltlm_engine.base.tables import FORMATS

if TYPE_CHECKING:
    from tiltlm.batch.cluster import RayRunner
    from tiltlm.batch.job import LocalRunner
    from tiltlm.batch.planner import JobStats
    from tiltlm.batch.reader import Source

RAY_ADDRESS = re.compile(r"auto|local|.*://.+|[^-].*:\d+")


@dataclass
class JobFlags:
    format: Annotated[str | None, Option(help="jsonl, csv, tsv, parquet or lines. Default: by name.")] = None
    prompt_column: Annotated[str | None, Option(help="A table's column of prompts. Default: prompt.")] = None
    template: Annotated[str | None, Option(help='Make each prompt from columns, as in "Describe {name}".')] = None
    chat: Chat = False
    system: Annotated[str | None, Option(help="A system turn before each chat. It implies --chat.")] = None
    preset: PresetFile = None
    ignore_tools: IgnoreTools = False
    table: Annotated[Path | None, Option(help="Also write the input with its texts: .csv, .tsv or .parquet.")] = None
    limit: Annotated[int | None, Option(min=1, help="Take only so many rows from the top.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Print the rows' errors, and generate nothing.")] = False
    ordered: Annotated[bool, Option("--ordered", help="Leave the records in the input's order.")] = False
    unique: Annotated[bool, Option("--unique", help="Draw near-duplicates of earlier texts again.")] = False
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the rows that failed before again.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Drop the output's records, and start anew.")] = False
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray; with no address, a local one.")] = None
    workers: Annotated[int | None, Option(min=1, help="Engines on Ray. Default: one a GPU, or 4 cores.")] = None


def add_default_ray_address(arguments: list[str]) -> list[str]:
    """Rewrites a --ray that no address follows to --ray=local, since typer has no flags with an optional value."""
    rewritten = list(arguments)
    for index, (word, following) in enumerate(itertools.pairwise([*arguments, ""])):
        if word == "--ray" and (not RAY_ADDRESS.fullmatch(following) or os.path.exists(following)):
            rewritten[index] = "--ray=local"
    return rewritten


@with_flag_groups
def batch(
    path: Annotated[Path, Argument(metavar="IN", help="JSON, CSV, TSV, Parquet or a prompt a line; - is stdin.")],
    steering: ControlFlags,
    attribute: MultiLabelFlags,
    verify: VerifyFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    job: JobFlags,
    output: Annotated[Path | None, Option("--output", "-o", help="JSON Lines, one record a sample.")] = None,
) -> None:
    """Run a file of requests, or resume one. Flags set defaults that a row can override."""
    from tiltlm.batch.digests import earlier_sentiment_method, predates_tools
    from tiltlm.batch.job import open_rows, run_job, spool_to_disk
    from tiltlm.batch.output import OutputFile, open_output
    from tiltlm.batch.planner import JobStats
    from tiltlm.batch.table import check_table, write_table
    from tiltlm.batch.tasks import check_defaults

    if job.workers and not job.ray:
        raise TiltError("--workers needs --ray")
    if job.dry_run:
        output, job = STDIN, replace(job, table=None, ray=None, unique=False)
    if not (output := output or (job.table and Path(f"{job.table}.jsonl"))):
        raise TiltError("give the output with -o OUT.jsonl or --table OUT.csv, or only check the input with --dry-run")
    labels = attribute.split_by_label()
    if not job.overwrite and (method := earlier_sentiment_method(output.resolve() if output.is_symlink() else output)):
        labels = {label: replace(x, method=method) if x.is_default_sentiment else x for label, x in labels.items()}
    preset = tiltlm.Preset.load(job.preset) if job.preset else tiltlm.Preset({})
    job = replace(job, chat=job.chat or preset.needs_chat or bool(sampling.tools))
    source = _build_source(path, job, tuple(labels))
    chat = source.prompt_builder.is_chat
    shared = drop_none({"seed": preset.fields.get("seed")}) | sampling.request_fields()  # each row derives its own seed
    controls = {label: steering.controls(flags, chat) + verify.controls() for label, flags in labels.items()}
    defaults = {label: shared | {"controls": controls[label]} for label in labels}
    for fields in defaults.values():  # a bad flag fails the command once, not every row
        check_defaults(preset.apply(fields))

    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(open_output(output, source, job.ordered, job.overwrite))
        if job.table:
            check_table(job.table, source, writer)
        if writer.resumes_version_1:  # a job of that older format read TSV quotes this way, and rows must match
            source = replace(source, trust_quotes=True)
        if writer.previous_job and predates_tools(writer.previous_job):
            source = replace(source, knows_tools=False)
        source = stack.enter_context(spool_to_disk(source)) if writer.previous_job or job.table else source
        rows = open_rows(source, job.limit)
        runner = stack.enter_context(_start_runner(engine, job, steering.plugin or []))
        for label, fields in defaults.items():
            dtype, fields["controls"] = runner.resolve_defaults(
                fields["controls"], labels[label].adapt_to_model, preset
            )
        if isinstance(writer, OutputFile):
            model = {"model": engine.model, "revision": engine.revision, "dtype": dtype, "weights": engine.weights}
            model |= drop_none({"kv_cache_dtype": engine.kv_cache_dtype})
            prompting = {
                "template": job.template,
                "chat": chat or None,
                "system": job.system,
                "preset": job.preset and preset,
            }
            by_label = None if "" in labels else [[label, fields["controls"]] for label, fields in defaults.items()]
            settings = {**model, **prompting, "defaults": next(iter(defaults.values())), "by_label": by_label}
            writer.begin(settings | {"unique": job.unique or None}, source.rows(), job.retry_failed)
        stats = JobStats(job.limit and job.limit * len(labels))
        with _report_early_stop(stats, output), show_progress(stats.progress):
            run_job(source, rows, writer, runner, defaults, preset, stats, engine.model, engine.revision, job.unique)
            if isinstance(writer, OutputFile):
                if job.table:
                    write_table(job.table, source, writer, job.limit)
                writer.finish()

    failed = stats.num_failed + writer.num_previous_errors
    if job.dry_run:
        errors.print(f"{stats.num_finished:,} rows checked; {failed:,} would fail")
    else:
        errors.print(printable(f"{stats.summary()}; results are in {output}" + f" and {job.table}" * bool(job.table)))
        if failed:
            errors.print(f"{failed:,} of its records are errors; fix their rows, and add --retry-failed")
    raise typer.Exit(1 if failed else 0)


def _build_source(path: Path, job: JobFlags, labels: tuple[str, ...]) -> "Source":
    from tiltlm.batch.columns import PromptBuilder
    from tiltlm.batch.reader import Source

    if path != STDIN and not path.exists():
        raise TiltError(f"{path} does not exist")
    file_format = job.format and check("--format", job.format.lower(), Literal[FORMATS])
    prompt_builder = PromptBuilder(job.template, job.chat, job.system)
    initial_stat = None if path == STDIN else path.stat()
    return Source(path, file_format, job.prompt_column, prompt_builder, job.ignore_tools, labels, initial_stat)


@contextlib.contextmanager
def _start_runner(engine: EngineFlags, job: JobFlags, plugins: list[str]) -> Iterator["LocalRunner | RayRunner"]:
    from tiltlm.batch.job import DryRunner, LocalRunner

    if not job.ray:
        with engine.load() as llm:
            yield DryRunner(llm) if job.dry_run else LocalRunner(llm)
        return
    if job.ray == "local":  # keeps it on loopback, on Linux too; Ray reads this as it is imported
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        from tiltlm.batch.cluster import RayRunner, ray_session
    except ModuleNotFoundError as error:
        raise TiltError(f"--ray needs {error.name}; install tiltlm with its `ray` extra") from None
    with ray_session(job.ray):
        yield RayRunner(dict(vars(engine)), plugins, job.workers)


@contextlib.contextmanager
def _report_early_stop(stats: "JobStats", output: Path) -> Iterator[None]:
    hint = f"; the finished rows are in {output}, and the same command goes on from there" if output.is_file() else ""
    try:
        yield
    except KeyboardInterrupt:
        errors.print(printable(f"stopped after {stats.summary()}{hint}"))
        raise typer.Abort from None
    except (OSError, TiltError) as error:
        raise TiltError(f"stopped early: {error}{hint}") from None
