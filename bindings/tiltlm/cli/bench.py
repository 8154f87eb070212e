"""`tiltlm bench`"""

import functools
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import tiltlm
from tiltlm.cli.attribute_flags import AttributeFlags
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
from tiltlm.cli.reports import bench_lines, comparison_lines, load_lines
from tiltlm.cli.terminal import printable, staged
from tiltlm_engine.base.errors import TiltError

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
    batches = itertools.starmap(comparing.batch_case, itertools.product(*sizes))
    due = map(comparing.load_case, rates) if rates else batches
    if old and ((cases := comparing.cases(old)).keys().isdisjoint(due) or rounds < 2):
        raise TiltError(f"--compare needs two --rounds or more, and one of that report's cases: {list(cases)}")
    with staged() as stages:
        advance = stages.counter("timing", 1)
        report = _under_load(setup, load, sizes, advance) if rates else _of_batches(setup, sizes, peer, advance)
    lines = load_lines(report) if rates else bench_lines(report)
    if old:
        report["comparison"] = comparing.compare(old, report, tolerance)
        lines += comparison_lines(report["comparison"])
        for warning in report["comparison"]["warnings"]:
            logging.getLogger("tiltlm").warning("%s", warning)
    print(json.dumps(report) if as_json else printable("\n".join(lines)))
    if plot:
        from tiltlm.cli import plots

        (plots.plot_load if rates else plots.plot_batches)(report, plot)
    raise typer.Exit(int(bool(old) and report["comparison"]["regressed"]))


@dataclass
class _Setup:
    flags: EngineFlags
    attribute: AttributeFlags
    controls: list[dict[str, Any]]
    top_k: int | None
    rounds: int
    random_weights: bool

    def load(self) -> tuple["tiltlm.Engine", Callable[[], Any]]:
        """The engine, and a way to load its peer. The controls are then fitted to it."""
        from tiltlm_engine.models.loader.pretrained import load_model

        tiltlm.Request.from_dict({"prompt": "", **self.fields()})  # a bad flag should not wait for the model
        if self.random_weights:
            return self._load_random()
        flags, engine = self.flags, self.flags.load()
        self.controls = self.attribute.fitted(self.controls, engine)
        return engine, lambda: load_model(flags.model, engine.dtype, revision=flags.revision).to(engine.device)

    def _load_random(self) -> tuple["tiltlm.Engine", Callable[[], Any]]:
        from tiltlm.bench.random_models import made_up_tokenizer, random_head, random_model, random_vector
        from tiltlm.engine import core_of
        from tiltlm_engine.base.config import choose_device, choose_dtype

        quiet_loading()
        device = choose_device(self.flags.device)
        build = functools.partial(random_model, self.flags.model, choose_dtype(self.flags.dtype, device), device)
        model = build()
        tokenizer = made_up_tokenizer(model.get_output_embeddings().weight.shape[0])
        options = {name: value for name, value in vars(self.flags).items() if name not in ("model", "revision")}
        engine = tiltlm.Engine.from_model(model, tokenizer, **options)
        if shape := core_of(engine).assets.model:  # no packaged head or vector fits random weights
            engine.register("random", random_head(shape.width))
            engine.register("sentiment", random_vector(shape.layers, shape.width))
        for control in self.controls:
            if control["type"] in ("pplm", "lookahead") and "label" in control:
                control.setdefault("head", "random")
        return engine, build

    def fields(self) -> dict[str, Any]:
        """Only those that were given, since a peer's server may refuse the others."""
        return given_flags({"controls": self.controls or None, "top_k": self.top_k})

    def described(self, engine: "tiltlm.Engine | None") -> dict[str, Any]:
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
    from tiltlm.bench.serving import highest_good_rate, measure_load
    from tiltlm.bench.targets import EngineTarget, ServerTarget

    goals, engine, traffic = load.goals(), None, load.traffic(*sizes[1:], setup.fields())
    target: EngineTarget | ServerTarget
    if load.url:
        if setup.random_weights or setup.flags != EngineFlags(setup.flags.model):
            raise TiltError("with --url the server has the engine, so of its flags only --model applies")
        target = ServerTarget(load.url, None if setup.flags.model == DEFAULT_MODEL else setup.flags.model)
        setup.flags.model = target.model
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
