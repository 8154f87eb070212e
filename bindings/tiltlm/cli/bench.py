"""The `tiltlm bench` command: measures latency and throughput, of fixed batches or under load."""

import functools
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import Field, FiniteFloat, Json, PositiveFloat, TypeAdapter, ValidationError
from typer import Option

import tiltlm
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags
from tiltlm.cli.flags import DEFAULT_MODEL, AsJson, EngineFlags, check_plot, drop_none, hide_hf_bars, with_flag_groups
from tiltlm.cli.reports import bench_lines, comparison_lines, load_lines
from tiltlm.cli.terminal import printable, show_stages
from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm.bench.serving import Traffic

Sizes = tuple[list[int], list[int], list[int]]  # batch sizes, prompt lengths, output lengths
Advance = Callable[[float], object]
LOAD_FLAGS = "--url, --num-prompts, --range-ratio, --prompts, --mix, --goodput and --seed"
Rates = Annotated[set[PositiveFloat], Field(min_length=1)]
Goals = dict[Literal["ttft", "tpot", "e2el"], Annotated[FiniteFloat, Field(gt=0)]]
MixEntry = tuple[Annotated[float, Field(gt=0, le=1)], Json[list[Any] | dict[str, Any]]]


@dataclass
class LoadFlags:  # a load test's request rates, traffic mix and latency goals
    rate: Annotated[str | None, Option(metavar="N,N", help="Send so many requests a second; inf is all at once.")] = (
        None
    )
    url: Annotated[str | None, Option(help="With --rate, measure this running OpenAI-compatible server.")] = None
    num_prompts: Annotated[int, Option(min=1, max=100_000, help="Requests in a round, at each rate.")] = 100
    range_ratio: Annotated[float, Option(min=0, max=0.99, help="Lengths vary by this share, either way.")] = 0.5
    prompts: Annotated[Path | None, Option(help="Send this file's rows, in place of random prompts.")] = None
    mix: Annotated[
        list[str] | None, Option(metavar="SHARE:JSON", help="This share of requests has these controls. Repeatable.")
    ] = None
    goodput: Annotated[
        list[str] | None, Option(metavar="NAME:MS", help="A goal for ttft, tpot or e2el. Repeatable.")
    ] = None
    seed: Annotated[int, Option(min=0, help="For the times, the lengths and the mix.")] = 0

    def rates(self) -> list[float]:
        """Returns --rate's requests per second, sorted, or [] if this is not a load test."""
        if self.rate is None:
            if self != LoadFlags():
                raise TiltError(f"{LOAD_FLAGS} need --rate")
            return []
        message = f"--rate takes numbers above 0, such as 1,4 or inf, not {self.rate!r}"
        return sorted(_parse_as(self.rate.replace(",", " ").split(), Rates, message))

    def goals(self) -> dict[str, float]:
        parts = (goal.partition(":") for text in self.goodput or () for goal in text.replace(",", " ").split())
        message = f"--goodput takes ttft, tpot or e2el with milliseconds, such as ttft:500, not {self.goodput}"
        return _parse_as({name.lower(): limit_ms for name, _, limit_ms in parts}, Goals, message)

    def build_traffic(self, prompt_tokens: list[int], new_tokens: list[int], fields: dict[str, Any]) -> "Traffic":
        """Returns the traffic to send. `fields` are the request fields; a --mix share replaces their controls."""
        from tiltlm.bench.serving import Traffic

        if prompt_tokens[1:] or new_tokens[1:]:
            raise TiltError("with --rate, --prompt-tokens and --new-tokens each take one number, the mean")
        mix = [(share, fields | {"controls": controls}) for share, controls in map(_parse_mix_entry, self.mix or ())]
        if (rest := 1 - sum(share for share, _ in mix)) < -1e-9:
            raise TiltError("the shares of --mix add up to more than 1")
        mix += [(rest, fields)] * (rest > 1e-9)
        rows = self._read_prompts()
        return Traffic(self.num_prompts, prompt_tokens[0], new_tokens[0], self.range_ratio, mix, rows, self.seed)

    def _read_prompts(self) -> list[dict[str, Any]]:
        from tiltlm.batch.job import open_rows
        from tiltlm.batch.reader import Source

        rows = list(itertools.islice(open_rows(Source(self.prompts), None), self.num_prompts)) if self.prompts else []
        if invalid := next((row for row in rows if row.error), None):
            raise TiltError(f"{self.prompts}, {invalid.location}: {invalid.error}")
        return [{name: value for name, value in row.fields.items() if name not in ("id", "metadata")} for row in rows]


def _parse_mix_entry(text: str) -> tuple[float, list[Any]]:
    message = f"""--mix takes a share and controls, such as 0.3:{{"type": "niwf"}}, not {text!r}"""
    share, controls = _parse_as(text.split(":", 1), MixEntry, message)
    return share, controls if isinstance(controls, list) else [controls]


def _parse_as(parts: Any, annotation: Any, message: str) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(parts)
    except ValidationError:
        raise TiltError(message) from None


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
    batch_sizes = _parse_sizes("rows", rows, 1)
    sizes = batch_sizes, _parse_sizes("prompt-tokens", prompt_tokens, 1), _parse_sizes("new-tokens", new_tokens, 2)
    check_plot(plot)
    if not load.url and (random_weights or not load.prompts):
        engine.speculate = False  # text that follows random tokens or weights often loops, which would flatter it
    setup = _BenchSetup(engine, attribute, steering.controls(attribute), top_k, rounds, random_weights)
    rates = load.rates()

    from tiltlm.bench import regression

    old = regression.read_report(compare, bool(rates)) if compare else None
    batches = itertools.starmap(regression.batch_case_name, itertools.product(*sizes))
    planned_cases = map(regression.load_case_name, rates) if rates else batches
    if old and ((cases := regression.rounds_by_case(old)).keys().isdisjoint(planned_cases) or rounds < 2):
        raise TiltError(f"--compare needs two --rounds or more, and one of that report's cases: {list(cases)}")
    with show_stages() as stages:
        advance = stages.counter("timing", 1)
        report = _bench_load(setup, load, sizes, advance) if rates else _bench_batches(setup, sizes, peer, advance)
    lines = load_lines(report) if rates else bench_lines(report)
    if old:
        report["comparison"] = regression.compare(old, report, tolerance)
        lines += comparison_lines(report["comparison"])
        for warning in report["comparison"]["warnings"]:
            logging.getLogger("tiltlm").warning("%s", warning)
    print(json.dumps(report) if as_json else printable("\n".join(lines)))
    if plot:
        from tiltlm.cli import plots

        (plots.plot_load if rates else plots.plot_batches)(report, plot)
    raise typer.Exit(int(bool(old) and report["comparison"]["regressed"]))


@dataclass
class _BenchSetup:
    flags: EngineFlags
    attribute: AttributeFlags
    controls: list[dict[str, Any]]
    top_k: int | None
    rounds: int
    random_weights: bool

    def load(self) -> tuple["tiltlm.Engine", Callable[[], Any]]:
        """Returns the engine and a loader for the transformers baseline, and adapts the controls to the model."""
        from tiltlm_engine.models.loader.pretrained import load_model

        tiltlm.Request.from_dict({"prompt": "", **self.request_fields()})  # validates the flags before the model loads
        if self.random_weights:
            return self._load_random_model()
        flags, engine = self.flags, self.flags.load()
        self.controls = self.attribute.adapt_to_model(self.controls, engine)
        return engine, lambda: load_model(flags.model, engine.dtype, revision=flags.revision).to(engine.device)

    def _load_random_model(self) -> tuple["tiltlm.Engine", Callable[[], Any]]:
        """Returns an engine with random weights, and a function that builds the same model for the baseline."""

        from tiltlm.bench.random_models import random_head, random_model, random_vector, synthetic_tokenizer
        from tiltlm.engine import core_of
        from tiltlm_engine.base.config import choose_device, choose_dtype

        hide_hf_bars()
        device = choose_device(self.flags.device)
        build = functools.partial(random_model, self.flags.model, choose_dtype(self.flags.dtype, device), device)
        model = build()
        tokenizer = synthetic_tokenizer(model.get_output_embeddings().weight.shape[0])
        options = {name: value for name, value in vars(self.flags).items() if name not in ("model", "revision")}
        engine = tiltlm.Engine.from_model(model, tokenizer, **options)
        if shape := core_of(engine).assets.identity:  # random weights have no packaged head, and need no fitted trait
            engine.register("random", random_head(shape.width))
            engine.register("sentiment", random_vector(shape.layers, shape.width))
        for control in self.controls:
            if control["type"] in ("pplm", "lookahead") and "label" in control:
                control.setdefault("head", "random")
        return engine, build

    def request_fields(self) -> dict[str, Any]:
        """Returns only the fields that were set, since another engine's server may reject the others."""
        return drop_none({"controls": self.controls or None, "top_k": self.top_k})

    def report_header(self, engine: "tiltlm.Engine | None") -> dict[str, Any]:
        import torch

        from tiltlm.bench.machine import describe_machine
        from tiltlm.bench.regression import FORMAT_VERSION
        from tiltlm_kernels import native
        from tiltlm_kernels.backends import backend_name

        header: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": self.flags.model}
        if engine:
            header |= {
                "random_weights": self.random_weights,
                "device": str(engine.device),
                "dtype": str(engine.dtype).removeprefix("torch."),
                "weights": self.flags.weights,
                "kv_cache_dtype": self.flags.kv_cache_dtype,
                "backend": backend_name(self.flags.backend, engine.device),
                "c_loops": native.LIBRARY is not None and engine.device.type == "cpu",
                "fast_path": engine.fast_path,
                "speculate": self.flags.speculate,
            }
        header |= {"controls": self.controls, "top_k": self.top_k, "rounds": self.rounds}
        return header | describe_machine(engine.device if engine else torch.device("cpu"))


def _bench_batches(setup: _BenchSetup, sizes: Sizes, peer: bool, advance: Advance) -> dict[str, Any]:
    """Times fixed batches of every combination of sizes, beside transformers if `peer`, and returns the report."""
    from tiltlm.bench.fixed_batches import Workload, measure_batches

    if setup.flags.max_batch is None:
        setup.flags.max_batch = max(sizes[0])
    engine, load_peer = setup.load()
    workloads = [Workload(*size, setup.controls, setup.top_k) for size in itertools.product(*sizes)]
    with engine:
        results = measure_batches(engine, workloads, load_peer if peer else None, setup.rounds, advance)
    return setup.report_header(engine) | {"results": results}


def _bench_load(setup: _BenchSetup, load: LoadFlags, sizes: Sizes, advance: Advance) -> dict[str, Any]:
    """Sends traffic at each --rate to the engine, or to the server at --url, and returns the report."""
    from tiltlm.bench.regression import LOAD_FORMAT
    from tiltlm.bench.serving import highest_good_rate, measure_load
    from tiltlm.bench.targets import EngineTarget, ServerTarget

    goals, engine, traffic = load.goals(), None, load.build_traffic(*sizes[1:], setup.request_fields())
    target: EngineTarget | ServerTarget
    if load.url:
        if setup.random_weights or setup.flags != EngineFlags(setup.flags.model):
            raise TiltError("with --url the server has the engine, so of its flags only --model applies")
        target = ServerTarget(load.url, None if setup.flags.model == DEFAULT_MODEL else setup.flags.model)
        setup.flags.model = target.model
    else:
        engine, _ = setup.load()
        target, traffic = EngineTarget(engine), load.build_traffic(*sizes[1:], setup.request_fields())
    results = measure_load(target, traffic, load.rates(), setup.rounds, goals, advance)
    shape = {name: value for name, value in vars(traffic).items() if name != "rows"}
    report = {"format": LOAD_FORMAT, **setup.report_header(engine), "url": load.url, "goodput": goals}
    report["traffic"] = json.loads(json.dumps(shape | {"prompts": load.prompts and load.prompts.name}))
    return report | {"highest_good_rate": highest_good_rate(results) if goals else None, "results": results}


def _parse_sizes(flag: str, text: str, minimum: int) -> list[int]:
    """Parses a list of sizes into rising order, since a smaller run could not free the memory of a larger one."""
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and minimum <= int(part) <= 1 << 20 for part in parts):
        raise TiltError(f"--{flag} takes whole numbers from {minimum} to 1048576, such as 8,32, not {text!r}")
    return sorted(set(map(int, parts)))
