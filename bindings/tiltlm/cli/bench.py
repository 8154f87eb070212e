"""`tiltlm bench`"""

import functools
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Option

from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.bench_table import bench_lines, comparison_lines, load_lines
from tiltlm.cli.flags import (
    DEFAULT_MODEL,
    AsJson,
    ControlFlags,
    EngineFlags,
    check_plot,
    given_flags,
    quiet_loading,
    with_flag_groups,
)
from tiltlm.cli.load_flags import LoadFlags
from tiltlm.cli.terminal import printable, progress_bar
from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm.engine import Engine

Sizes = tuple[list[int], list[int], list[int]]
Advance = Callable[[float], object]


@with_flag_groups
def bench(
    steering: ControlFlags,
    attribute: AttributeFlags,
    engine: EngineFlags,
    load: LoadFlags,
    rows: Annotated[str, Option(metavar="N,N", help="Batch sizes.")] = "1,8,32",
    prompt_tokens: Annotated[str, Option(metavar="N,N", help="Lengths of the prompts.")] = "8",
    new_tokens: Annotated[str, Option(metavar="N,N", help="Tokens that each row writes.")] = "32",
    top_k: Annotated[int | None, Option(help="0 is off. Default: 50, or 10 with PPLM.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each size.")] = 3,
    random_weights: Annotated[bool, Option("--random-weights", help="Use only the model's shape.")] = False,
    peer: Annotated[bool, Option(help="Also time transformers' generate.")] = True,
    plot: Annotated[Path | None, Option(help="Also draw the figures in this .png, .svg or .pdf file.")] = None,
    compare: Annotated[Path | None, Option(metavar="OLD.json", help="Exit with 1 if slower than this report.")] = None,
    tolerance: Annotated[float, Option(min=0, max=10, help="The slowdown that --compare lets pass.")] = 0.05,
    as_json: AsJson = False,
) -> None:
    """Measure latency and throughput: of fixed batches beside transformers, or with --rate under load."""
    sizes = _sizes("rows", rows, 1), _sizes("prompt-tokens", prompt_tokens, 1), _sizes("new-tokens", new_tokens, 2)
    check_plot(plot)
    setup, rates = _Setup(engine, attribute, steering.controls(attribute), top_k, rounds, random_weights), load.rates()

    from tiltlm.bench import comparing

    old = comparing.read_report(compare, bool(rates)) if compare else None
    due = (
        map(comparing.load_case, rates) if rates else itertools.starmap(comparing.batch_case, itertools.product(*sizes))
    )
    if old and (rounds < 2 or comparing.cases(old).keys().isdisjoint(due)):
        raise TiltError(
            f"--compare needs two --rounds or more, and one of that report's cases: {list(comparing.cases(old))}"
        )
    with progress_bar() as bar:
        advance = functools.partial(bar.advance, bar.add_task("timing", total=1))
        report = _under_load(setup, load, sizes, advance) if rates else _of_batches(setup, sizes, peer, advance)
    lines = load_lines(report) if rates else bench_lines(report)
    if old:
        report["comparison"] = comparing.compare(old, report, tolerance)
        lines += comparison_lines(report["comparison"])
        for warning in report["comparison"]["warnings"]:
            logging.getLogger("tiltlm").warning("%s", warning)
    print(json.dumps(report) if as_json else printable("\n".join(lines)))
    if plot:
        from tiltlm.bench import plotting

        (plotting.plot_load if rates else plotting.plot)(report, plot)
    raise typer.Exit(int(bool(old) and report["comparison"]["regressed"]))


@dataclass
class _Setup:
    flags: EngineFlags
    attribute: AttributeFlags
    controls: list[dict[str, Any]]
    top_k: int | None
    rounds: int
    random_weights: bool

    def load(self) -> tuple["Engine", Callable[[], Any]]:
        """The engine, and a way to load its peer. The controls are then fitted to it."""
        from tiltlm_engine.requests.request import Request

        Request.from_dict({"prompt": "", **self.fields()})  # a bad flag should not wait for the model
        engine, load_peer = (_with_random_weights if self.random_weights else _with_real_weights)(self.flags)
        self.controls = (_with_random_assets if self.random_weights else self.attribute.fitted)(self.controls, engine)
        return engine, load_peer

    def fields(self) -> dict[str, Any]:
        """Only those that were given, since a peer's server may refuse the others."""
        return given_flags({"controls": self.controls or None, "top_k": self.top_k})

    def described(self, engine: "Engine | None") -> dict[str, Any]:
        import torch

        from tiltlm.bench.comparing import FORMAT_VERSION
        from tiltlm.bench.machine import describe_machine
        from tiltlm_kernels import native
        from tiltlm_kernels.backends import backend_name

        facts: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": self.flags.model}
        if engine:
            facts |= {
                "random_weights": self.random_weights,
                "device": str(engine.device),
                "dtype": str(engine.dtype).removeprefix("torch."),
                "weights": self.flags.weights,
                "backend": backend_name(self.flags.backend, engine.device),
                "c_loops": native.LIBRARY is not None and engine.device.type == "cpu",
                "fast_path": engine.fast_path,
            }
        facts |= {"controls": self.controls, "top_k": self.top_k, "rounds": self.rounds}
        return facts | describe_machine(engine.device if engine else torch.device("cpu"))


def _of_batches(setup: _Setup, sizes: Sizes, peer: bool, advance: Advance) -> dict[str, Any]:
    from tiltlm.bench.measuring import measure
    from tiltlm.bench.workload import Workload

    if setup.flags.max_batch is None:
        setup.flags.max_batch = max(sizes[0])
    engine, load_peer = setup.load()
    workloads = [Workload(*size, setup.controls, setup.top_k) for size in itertools.product(*sizes)]
    with engine:
        results = measure(engine, workloads, load_peer if peer else None, setup.rounds, advance)
    return setup.described(engine) | {"results": results}


def _under_load(setup: _Setup, load: LoadFlags, sizes: Sizes, advance: Advance) -> dict[str, Any]:
    from tiltlm.bench.comparing import LOAD_FORMAT
    from tiltlm.bench.engine_target import EngineTarget
    from tiltlm.bench.server_target import ServerTarget
    from tiltlm.bench.serving import Target, highest_good_rate, measure_load

    goals, engine, traffic = load.goals(), None, load.traffic(*sizes[1:], setup.fields())
    if load.url:
        if setup.random_weights or setup.flags != EngineFlags(setup.flags.model):
            raise TiltError("with --url the server has the engine, so of its flags only --model applies")
        server = ServerTarget(load.url, None if setup.flags.model == DEFAULT_MODEL else setup.flags.model)
        setup.flags.model, target = server.model, cast(Target, server)
    else:
        engine, _ = setup.load()
        target, traffic = EngineTarget(engine), load.traffic(*sizes[1:], setup.fields())
    results = measure_load(target, traffic, load.rates(), setup.rounds, goals, advance)
    shape = {name: value for name, value in vars(traffic).items() if name != "rows"}
    report = {"format": LOAD_FORMAT, **setup.described(engine), "url": load.url, "goodput": goals}
    report["traffic"] = json.loads(json.dumps(shape | {"prompts": load.prompts and load.prompts.name}))
    return report | {"highest_good_rate": highest_good_rate(results) if goals else None, "results": results}


def _sizes(flag: str, text: str, least: int) -> list[int]:
    """In rising order, since a smaller run could not give back the memory of a larger one."""
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and least <= int(part) <= 1 << 20 for part in parts):
        raise TiltError(f"--{flag} takes whole numbers from {least} to 1048576, such as 8,32, not {text!r}")
    return sorted(set(map(int, parts)))


def _with_real_weights(flags: EngineFlags) -> tuple["Engine", Callable[[], Any]]:
    from tiltlm_engine.models.loading import load_model

    engine = flags.load()
    return engine, lambda: load_model(flags.model, engine.dtype, revision=flags.revision).to(engine.device)


def _with_random_weights(flags: EngineFlags) -> tuple["Engine", Callable[[], Any]]:
    from tiltlm.bench.random_models import made_up_tokenizer, random_model
    from tiltlm.engine import Engine
    from tiltlm_engine.models.loading import choose_device, choose_dtype

    quiet_loading()
    device = choose_device(flags.device)
    build = functools.partial(random_model, flags.model, choose_dtype(flags.dtype, device), device)
    model = build()
    tokenizer = made_up_tokenizer(model.get_output_embeddings().weight.shape[0])
    options = {name: value for name, value in vars(flags).items() if name not in ("model", "revision")}
    return Engine.from_model(model, tokenizer, **options), build


def _with_random_assets(controls: list[dict[str, Any]], engine: "Engine") -> list[dict[str, Any]]:
    """No packaged head or vector fits random weights."""
    from tiltlm.bench.random_models import random_head, random_vector
    from tiltlm.engine import core_of

    if model := core_of(engine).assets.model:
        engine.register("random", random_head(model.width))
        engine.register("sentiment", random_vector(model.layers, model.width))
    return [
        {"head": "random"} | control if control["type"] in ("pplm", "lookahead") and "label" in control else control
        for control in controls
    ]
