"""The command line. A command imports the engine when it runs, so that `--help` stays quick."""

import importlib.metadata
import io
import os
import sys
from typing import Annotated, Any

import typer

from tiltlm.cli import batch, bench, corpus, evaluate, explain, generate, serve, summarize, training, tune
from tiltlm.cli.terminal import printable, start_logging
from tiltlm_engine.base.errors import TiltError, shortened

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)
app.command()(batch.batch)
app.command()(summarize.summarize)
app.command()(explain.explain)
app.command()(tune.tune)
app.command("eval")(evaluate.evaluate)
app.command()(bench.bench)
app.command(context_settings={"auto_envvar_prefix": "TILTLM"})(serve.serve)
app.add_typer(corpus.app, name="corpus")
app.add_typer(training.head_app, name="head")
app.add_typer(training.vector_app, name="vector")


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("tiltlm"))
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Steer a frozen language model while it decodes."""
    start_logging()


def _check_repeats(command: Any, arguments: list[str]) -> None:
    """The parser keeps the last of a flag's values in silence, so differing ones are refused before it runs."""
    words = iter(arguments)
    while hasattr(command, "commands"):
        if not (command := command.commands.get(next(words, ""))):
            return
    valued = [own for own in command.params if own.param_type_name == "option" and not own.is_flag]
    options, given = {name: own for own in valued for name in own.opts}, dict[str, str]()
    for word in iter(lambda: next(words, "--"), "--"):
        name, joined, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if option := options.get(name):
            value = value if joined else next(words, "")
            if not option.multiple and (first := given.setdefault(option.name, value)) != value:
                raise TiltError(f"{name} takes one value, and is given both {first!r} and {value!r}")


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if os.environ.get("TILTLM_PORT", "").startswith("tcp://"):  # Kubernetes sets it for a service named tiltlm
        del os.environ["TILTLM_PORT"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    try:
        command, given = typer.main.get_command(app), batch.with_ray_address(arguments or sys.argv[1:] or ["--help"])
        _check_repeats(command, given)
        status = command(given, prog_name="tiltlm", standalone_mode=False)
    except typer.Abort:
        status = 130
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer's usage errors have no public base class
        if not (usage or isinstance(error, TiltError | OSError)):
            raise
        print("error:", printable(shortened(" ".join(str(usage() if usage else error).split()))), file=sys.stderr)
        status = 2
    sys.exit(status or 0)
