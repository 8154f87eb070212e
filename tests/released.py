"""What a release gives and offers. `python tests/released.py`, with that release installed, records it."""

import dataclasses
import importlib
import inspect
import json
import math
from pathlib import Path

import tiny
from tiltlm import (
    NIWF,
    PPLM,
    PPMI,
    Engine,
    Grounded,
    LogitBias,
    Lookahead,
    Request,
    StepControl,
    Valence,
    corpus_from_texts,
)

RECORDED = Path(__file__).with_name("recorded")
TOKENS, INTERFACE = RECORDED / "release-tokens.jsonl", RECORDED / "release-interface.json"
MODULES = "tiltlm", "tiltlm_kernels", *(f"tiltlm.{x}" for x in ("server", "ray", "transformers"))
MODELS = {
    "gpt2": lambda: tiny.model("gpt2"),
    "llama": lambda: tiny.model("llama"),
    "mistral": lambda: tiny.model("mistral", sliding_window=9),
    "gemma": lambda: tiny.model("gemma"),
    "gpt_neox": lambda: tiny.model("gpt_neox"),
    "t5": lambda: tiny.seq2seq("t5"),
    "bart": lambda: tiny.seq2seq("bart", forced_bos_token_id=3, forced_eos_token_id=0, no_repeat_ngram_size=2),
}
KEPT = "token_ids", "text", "finish_reason", "prompt_tokens"


@dataclasses.dataclass(frozen=True)
class NoTokenTwice(StepControl):
    def start(self, scope):
        return []

    def adjust(self, logits, rows):
        for own, row in zip(logits, rows, strict=True):
            own[row.state] = -math.inf
        return logits

    def advance(self, state, token):
        state.append(token)
        return state


def cases(fast_path):
    """Each request's fields, by name."""
    corpus, lexicon = corpus_from_texts([tiny.TEXT], tiny.tokenizer()), tiny.lexicon()[0]
    chat = {"prompt": None, "messages": [{"role": "user", "content": "What does the database store on disk?"}]}
    niwf, valence = NIWF(corpus, strength=2), Valence("positive", lexicon=lexicon)
    spelling = LogitBias({tiny.tokenizer().encode(x)[0]: 5 for x in (" t", "he", "T", " the", " The", "e")}, once=True)
    negating = LogitBias({tiny.tokenizer().encode(x)[0]: 4 for x in ("n", "o", "'", "t")})
    penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.3}
    fields = {
        "plain": {"n": 3},
        "long": {"prompt": tiny.random_prompt(45), "max_tokens": 80, "ignore_eos": True, "n": 2},
        "greedy": {"temperature": 0},
        "nucleus": {"top_k": 0, "top_p": 0.8, "temperature": 0.7},
        "untruncated": {"top_k": 0, "temperature": 1.3},
        "chat": chat,
        "repetition": {"repetition_penalty": 1.5, "top_k": 5},
        "presence": {"presence_penalty": -1.0, "top_k": 20},
        "frequency": {"frequency_penalty": 0.8, "controls": [LogitBias({5: 6, 6: 6})]},
        "penalties": penalties | {"n": 2, "logprobs": 2},
        "stops": {"stop": ["e", " a"], "n": 4},
        "eos": {"controls": [LogitBias({0: 4})], "n": 4},
        "min_tokens": {"controls": [LogitBias({0: 20})], "min_tokens": 5},
        "once": {"controls": [spelling], "n": 3, "max_tokens": 30},
        "ban": {"controls": [LogitBias(dict.fromkeys(range(4, 300), -math.inf))]},
        "niwf": {"controls": [niwf], "lift": True},
        "niwf embedded": {"controls": [NIWF()]},
        "niwf additive": {"controls": [NIWF(corpus, form="additive", once=False, strength=3)]},
        "niwf in chat": chat | {"controls": [niwf]},
        "ppmi": {"controls": [PPMI(corpus, "database", min_count=1, strength=4)]},
        "ppmi on the prompt": {"prompt": tiny.TEXT[:160], "controls": [PPMI("prompt", "query", strength=5)]},
        "valence": {"controls": [valence], "max_tokens": 40, "n": 2},
        "valence embedded": {"controls": [Valence("negative"), negating]},
        "three biases": {"controls": [niwf, valence, spelling], **penalties},
        "grounded": {"prompt": tiny.TEXT[:160], "controls": [Grounded(), niwf]},
        "step control": {"controls": [NoTokenTwice()], "top_k": 3, "n": 2},
        "unique first tokens": {"unique_first_token": True, "n": 4},
        "beams": {"num_beams": 4, "n": 3},
        "beams that end": {"num_beams": 3, "n": 2, "controls": [LogitBias({0: 2})], "length_penalty": 2.0},
        "beams with stops": {"num_beams": 3, "n": 3, "stop": "e", "length_penalty": 0.0},
        "beams with biases": {"num_beams": 3, "n": 2, "controls": [niwf, valence, spelling]},
        "beams with penalties": {"num_beams": 3, **penalties},
        "beams with step controls": {"num_beams": 4, "n": 2, "controls": [NoTokenTwice()]},
        "grounded beams": {"prompt": tiny.TEXT[:160], "num_beams": 3, "controls": [Grounded(), niwf]},
        "unique beams": {"num_beams": 2, "n": 3, "unique_first_token": True},
    }
    if fast_path:
        aim = {"head": tiny.head(), "label": "positive"}
        pplm = {**aim, "iterations": 2, "step_size": 0.1, "lexicon": lexicon}
        fields |= {
            "pplm": {"controls": [PPLM(**pplm)], "n": 2},
            "pplm-ft": {"controls": [PPLM(**pplm, threshold="fixed")], "max_tokens": 70, "ignore_eos": True},
            "pplm-dt": {"controls": [PPLM(**pplm, threshold="dynamic")], "trace": True, "n": 2},
            "pplm in chat": chat | {"controls": [PPLM(**pplm, horizon=2, grad_length=9)]},
            "pplm's bag": {"controls": [PPLM(words=["lake", "key"], decay=True, step_size=0.3)], "n": 2},
            "pplm with all": {"controls": [PPLM(**pplm, token_ids=[5]), niwf, NoTokenTwice()], **penalties},
            "pplm, long prompt": {"prompt": tiny.random_prompt(50), "controls": [PPLM(**pplm)], "n": 2},
            "look-ahead": {"controls": [Lookahead(**aim)], "n": 2},
            "look-ahead in chat": chat | {"controls": [Lookahead(**aim, strength=1)], "n": 2},
            "look-ahead's pairs": {"controls": [Lookahead(**aim, strength=0.3), LogitBias({7: 9, 8: 9})]},
            "look-ahead with all": {"controls": [Lookahead(**aim), valence, NoTokenTwice()], **penalties},
            "look-ahead, long prompt": {"prompt": tiny.random_prompt(48), "controls": [Lookahead(**aim)], "n": 3},
        }
    usual = {"prompt": "The database answers the", "max_tokens": 18}
    return {name: usual | {"id": name, "seed": seed} | own for seed, (name, own) in enumerate(fields.items())}


def engine_and_requests(model, **options):
    engine = Engine.from_model(MODELS[model](), tiny.tokenizer(), **options)
    return engine, [Request(**fields) for fields in cases(engine.fast_path).values()]


def kept(model, completion):
    return {"model": model, "id": completion.id, **{name: getattr(completion, name) for name in KEPT}}


def interface():
    """Every name, argument, flag and route, each with its default if it has one."""
    import typer

    from tiltlm.cli import app
    from tiltlm.server import create_app

    offered = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            offered |= _python_names(f"{module.__name__}.{name}", getattr(module, name))
    offered |= _flags("tiltlm", typer.main.get_command(app))
    paths = create_app(tiny.engine()).openapi()["paths"]
    return offered | {f"{method.upper()} {path}": None for path, methods in paths.items() for method in methods}


def _python_names(name, value):
    names = {name: None}
    if inspect.isclass(value):
        own = (x for base in value.__mro__ if base.__module__.startswith("tiltlm") for x in vars(base))
        for member in (x for x in own if not x.startswith("_")):
            names |= _python_names(f"{name}.{member}", getattr(value, member))
    if inspect.isfunction(value) or (inspect.isclass(value) and inspect.isfunction(value.__init__)):
        for place, own in enumerate(inspect.signature(value).parameters.values()):
            plain = isinstance(own.default, int | float | str | tuple | None)
            default = repr(own.default) if plain else "required" if own.default is own.empty else "made anew"
            by_place = f", place {place}" * (own.kind is own.POSITIONAL_OR_KEYWORD)
            names[f"{name}({own.name})"] = default + by_place
    return names


def _flags(name, command):
    flags = {name: None}
    for own in command.params:
        flags |= {f"{name} {flag}": str(own.default) for flag in [*own.opts, *own.secondary_opts]}
    for word, inner in getattr(command, "commands", {}).items():
        flags |= _flags(f"{name} {word}", inner)
    return flags


if __name__ == "__main__":
    with TOKENS.open("w") as file:
        for model in MODELS:
            engine, requests = engine_and_requests(model)
            for completion in (completion for request in requests for completion in engine.generate(request)):
                print(json.dumps(kept(model, completion), separators=(",", ":")), file=file)
    INTERFACE.write_text(json.dumps(interface(), indent=0, sort_keys=True) + "\n")
