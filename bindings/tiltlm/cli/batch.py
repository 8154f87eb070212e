"""`tiltlm batch`"""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.flags import ControlFlags, EngineFlags, SamplingFlags, with_flag_groups
from tiltlm.cli.terminal import errors, printable, progress_bar
from tiltlm_engine.errors import TiltError
from tiltlm_engine.files import READ_ERRORS, decompressed, format_suffix


@with_flag_groups
def batch(
    source: Annotated[Path, Argument(metavar="IN", help="JSON Lines, one request a line; also .gz or .xz.")],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines, one record a sample.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that holds results.")] = False,
) -> None:
    """Run a file of requests. Flags set defaults that a row can override."""
    from tiltlm.batch import Tally, check_controls, check_output, open_lines, run_batch, write_job_file
    from tiltlm_engine.request import Request

    if format_suffix(source) in (".csv", ".tsv"):
        raise TiltError(f'{source}: the input must be JSON Lines, with rows such as {{"prompt": "The lake"}}')
    defaults = {**sampling.fields(), "controls": steering.controls(attribute)}
    Request.from_dict({**defaults, "prompt": ""})  # a bad flag is the user's mistake, not every row's
    check_output(source, output, overwrite)

    with source.open("rb") as raw, engine.load() as loaded, progress_bar() as bar:
        defaults["controls"] = attribute.fitted(defaults["controls"], loaded)
        check_controls(loaded, Request("", controls=defaults["controls"]).controls)
        started, task = time.monotonic(), bar.add_task("", total=source.stat().st_size or None)

        def summary(tally: Tally) -> str:
            rate = tally.tokens / max(time.monotonic() - started, 1e-9)
            return f"{tally.rows:,} rows, {tally.failed:,} failed, {tally.tokens:,} tokens, {rate:,.0f} tokens/s"

        def report(tally: Tally) -> None:
            bar.update(task, description=summary(tally), completed=raw.tell() if raw.seekable() else 0)

        with open_lines(decompressed(raw, source)) as lines, output.open("w", encoding="utf-8") as records:
            if output.is_file():
                dtype = str(loaded.dtype).removeprefix("torch.")
                write_job_file(output, {"model": engine.model, "dtype": dtype, "defaults": defaults})
            try:
                tally = run_batch(loaded, lines, records, defaults, report)
            except READ_ERRORS as error:
                raise TiltError(f"stopped early, with the finished rows of {source} in {output}: {error}") from None
    errors.print(printable(f"{summary(tally)}; results are in {output}"))
    raise typer.Exit(1 if tally.failed else 0)
