"""How the controls move the next token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiltlm.engine import Engine, core_of
from tiltlm.figures import legible, save_figure
from tiltlm_engine.controls.builtin import PPLM, Control
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import Request, wants_bos

UNSTEERED, TOGETHER = "unsteered", "together"


def explanation(engine: Engine, request: Request, temperature: float, top: int) -> dict[str, Any]:
    """The `top` tokens of each condition, in unsteered order, with their log-probabilities in all of them."""
    plain = replace(request, controls=(), add_bos=wants_bos(request), temperature=1.0, num_beams=1, logprobs=0)
    conditions = {UNSTEERED: plain, f"temperature {temperature:g}": replace(plain, temperature=temperature)}
    conditions |= {name: replace(plain, controls=[own]) for name, own in _named(request.controls).items()}
    if len(request.controls) > 1:
        conditions[TOGETHER] = replace(plain, controls=request.controls)
    found = dict(zip(conditions, _distributions(engine, list(conditions.values())), strict=True))
    chosen = {token for logprobs in found.values() for token in list(logprobs)[:top]}
    ranks = {token: rank for rank, token in enumerate(found[UNSTEERED])}
    tokens = [
        {
            "id": token,
            "text": core_of(engine).vocabulary.token_bytes(token).decode(errors="backslashreplace"),
            "logprobs": {name: logprobs.get(token) for name, logprobs in found.items()},
        }
        for token in sorted(chosen, key=lambda token: ranks.get(token, len(ranks)))
    ]
    return {"model": core_of(engine).name, "conditions": list(conditions), "tokens": tokens}


def plot(report: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    tokens = report["tokens"]
    figure = Figure(figsize=(max(3 + 0.3 * len(tokens), 6), 4), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(name for name in report["conditions"] if name != TOGETHER):
        values = [token["logprobs"][name] for token in tokens]
        style = ["k.-", "k.--"][place] if place < 2 else "osD^v"[(place - 2) % 5] + ":"
        axes.plot([math.nan if x is None else x for x in values], style, label=name, alpha=0.45 if place == 1 else 1)
    labels = [legible(token["text"].strip()) or repr(token["text"]) for token in tokens]
    axes.set_xticks(range(len(tokens)), labels, rotation=50, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_ylabel("Log-probability")
    axes.set_title(
        legible(f"The next token after “{report['prompt'][-60:]}” ({report['model'][-40:]})"), parse_math=False
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center")
    save_figure(figure, path)


def _named(controls: Sequence[Control]) -> dict[str, Control]:
    names = [type(control).__name__ for control in controls]
    for place, control in enumerate(controls):
        if isinstance(control, PPLM) and control.threshold:  # its choice comes after the distribution
            names[place] += " before its threshold"
    return {name + f" {at + 1}" * (names.count(name) > 1): controls[at] for at, name in enumerate(names)}


def _distributions(engine: Engine, requests: list[Request]) -> list[dict[int, float]]:
    """Of the first token that the model is free to choose: every possible one, best first."""
    core, outbox = core_of(engine), list[Chunk]()
    step = core.generation.num_forced_bos
    length = step + 1 + (core.generation.forced_eos is not None)
    prepared = [core.prepare(replace(request, max_tokens=length)) for request in requests]
    for own in prepared:
        vars(own.params).update(logprobs=core.vocabulary.size)  # past what a request may ask for
        core.add_request(own, outbox, streams=False)
    while any(own.num_unfinished for own in prepared):
        core.step()
    if error := next((chunk.error for chunk in outbox if chunk.error), None):
        raise error
    found = {chunk.handle: dict(chunk.logprobs[step]) for chunk in outbox if chunk.logprobs}
    return [found[own.handle] for own in prepared]
