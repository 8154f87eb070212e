"""`tiltlm bench`"""

import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.bench_table import bench_lines
from tiltlm.cli.flags import AsJson, ControlFlags, EngineFlags, check_plot, quiet_loading, with_flag_groups
from tiltlm.cli.terminal import printable, progress_bar
from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm.engine import Engine

FORMAT_VERSION = 1


@with_flag_groups
def bench(
    steering: ControlFlags,
    attribute: AttributeFlags,
    engine: EngineFlags,
    rows: Annotated[str, Option(metavar="N,N", help="Batch sizes.")] = "1,8,32",
    prompt_tokens: Annotated[str, Option(metavar="N,N", help="Lengths of the prompts.")] = "8",
    new_tokens: Annotated[str, Option(metavar="N,N", help="Tokens that each row writes.")] = "32",
    top_k: Annotated[int | None, Option(help="0 is off. Default: 50, or 10 with PPLM.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each size.")] = 3,
    random_weights: Annotated[bool, Option("--random-weights", help="Use only the model's shape.")] = False,
    peer: Annotated[bool, Option(help="Also time transformers' generate.")] = True,
    plot: Annotated[Path | None, Option(help="Also draw the figures in this .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure latency and throughput on this machine, beside transformers."""
    sizes = _sizes("rows", rows, 1), _sizes("prompt-tokens", prompt_tokens, 1), _sizes("new-tokens", new_tokens, 2)
    check_plot(plot)
    controls = steering.controls(attribute)

    from tiltlm.bench.machine import describe_machine
    from tiltlm.bench.measuring import measure
    from tiltlm.bench.workload import Workload
    from tiltlm_engine.requests.request import Request
    from tiltlm_kernels import native
    from tiltlm_kernels.backends import backend_name

    Request.from_dict({"prompt": "", "controls": controls, "top_k": top_k})  # a bad flag should not wait for the model
    if engine.max_batch is None:
        engine.max_batch = max(sizes[0])
    loaded, load_peer = (_with_random_weights if random_weights else _with_real_weights)(engine)
    controls = _with_random_assets(controls, loaded) if random_weights else attribute.fitted(controls, loaded)
    workloads = [Workload(*size, controls, top_k) for size in itertools.product(*sizes)]
    with loaded, progress_bar() as bar:
        advance = functools.partial(bar.advance, bar.add_task("timing", total=1))
        results = measure(loaded, workloads, load_peer if peer else None, rounds, advance)
    report = {
        "format_version": FORMAT_VERSION,
        "model": engine.model,
        "random_weights": random_weights,
        "device": str(loaded.device),
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "weights": engine.weights,
        "backend": backend_name(engine.backend, loaded.device),
        "c_loops": native.LIBRARY is not None and loaded.device.type == "cpu",
        "fast_path": loaded.fast_path,
        "controls": controls,
        "top_k": top_k,
        "rounds": rounds,
        **describe_machine(loaded.device),
        "results": results,
    }
    print(json.dumps(report) if as_json else printable("\n".join(bench_lines(report))))
    if plot:
        from tiltlm.bench import plotting

        plotting.plot(report, plot)


def _sizes(flag: str, text: str, least: int) -> list[int]:
    """In rising order, since a smaller run could not give back the memory of a larger one."""
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and least <= int(part) <= 1 << 20 for part in parts):
        raise TiltError(f"--{flag} takes whole numbers from {least} to 1048576, such as 8,32, not {text!r}")
    return sorted(set(map(int, parts)))


def _with_real_weights(flags: EngineFlags) -> tuple["Engine", Callable[[], Any]]:
    from tiltlm_engine.models.loading import load_model

    engine = flags.load()
    return engine, lambda: load_model(flags.model, engine.dtype).to(engine.device)


def _with_random_weights(flags: EngineFlags) -> tuple["Engine", Callable[[], Any]]:
    from tiltlm.bench.random_models import made_up_tokenizer, random_model
    from tiltlm.engine import Engine
    from tiltlm_engine.models.loading import choose_device, choose_dtype

    quiet_loading()
    device = choose_device(flags.device)
    build = functools.partial(random_model, flags.model, choose_dtype(flags.dtype, device), device)
    model = build()
    tokenizer = made_up_tokenizer(model.get_output_embeddings().weight.shape[0])
    return Engine.from_model(**vars(flags) | {"model": model}, tokenizer=tokenizer), build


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
