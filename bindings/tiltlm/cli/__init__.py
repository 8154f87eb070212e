"""The `tiltlm` command line. Each command imports the engine only when it runs, so that `--help` stays quick."""

import importlib.metadata
import io
import os
import sys
from typing import Annotated, Any

import typer

from tiltlm.cli import batch, bench, corpus, evaluate, explain, generate, serve, states, summarize, training, tune
from tiltlm.cli.terminal import printable, start_logging
from tiltlm_engine.base.errors import TiltError, truncate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)
app.command()(batch.batch)
app.command()(summarize.summarize)
app.command()(explain.explain)
app.command()(states.states)
app.command()(tune.tune)
app.command("eval")(evaluate.evaluate)
app.command()(bench.bench)
app.command(context_settings={"auto_envvar_prefix": "TILTLM"})(serve.serve)
app.add_typer(corpus.app, name="corpus")
app.add_typer(training.head_app, name="head")
app.add_typer(training.vector_app, name="vector")


def _show_version(requested: bool) -> None:
    if requested:
        print(importlib.metadata.version("tiltlm"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Steer a frozen language model while it decodes."""
    start_logging()


def _reject_repeated_flags(command: Any, arguments: list[str]) -> None:
    """Raises if a single-valued flag is given two different values, of which typer would silently keep the last."""
    words = iter(arguments)
    while hasattr(command, "commands"):
        if not (command := command.commands.get(next(words, ""))):
            return
    valued = [param for param in command.params if param.param_type_name == "option" and not param.is_flag]
    options = {name: param for param in valued for name in param.opts}
    first_values: dict[str, str] = {}
    for word in iter(lambda: next(words, "--"), "--"):
        name, joined, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if option := options.get(name):
            value = value if joined else next(words, "")
            if not option.multiple and (first := first_values.setdefault(option.name, value)) != value:
                raise TiltError(f"{name} takes one value, and is given both {first!r} and {value!r}")


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if os.environ.get("TILTLM_PORT", "").startswith("tcp://"):  # Kubernetes sets it for a service named tiltlm
        del os.environ["TILTLM_PORT"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    try:
        command = typer.main.get_command(app)
        arguments = batch.add_default_ray_address(arguments or sys.argv[1:] or ["--help"])
        _reject_repeated_flags(command, arguments)
        status = command(arguments, prog_name="tiltlm", standalone_mode=False)
    except typer.Abort:
        status = 130
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer's usage errors have no public base class
        if not (usage or isinstance(error, TiltError | OSError)):
            raise
        print("error:", printable(truncate(" ".join(str(usage() if usage else error).split()))), file=sys.stderr)
        status = 2
    sys.exit(status or 0)
