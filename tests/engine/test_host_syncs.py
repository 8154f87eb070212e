"""A step waits for the device once, to read its tokens."""

import importlib
import warnings

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Request, Valence
from tiltlm_engine.core import Core
from tiltlm_engine.models import loading
from tiltlm_engine.runners import building, graphs

LEXICON, AIM = tiny.lexicon()[0], {"head": tiny.head(), "label": "positive"}
PLAIN = [
    {},
    {"controls": [LogitBias({5: 2}), Valence("positive", lexicon=LEXICON)], "logprobs": 3, "n": 2, "top_p": 0.9},
    {"repetition_penalty": 1.2, "min_tokens": 2},
]
STEERED = [
    {"controls": [PPLM(**AIM, iterations=2, threshold="dynamic", lexicon=LEXICON)], "trace": True, "logprobs": 1},
    {"controls": [PPLM(**AIM, iterations=1, horizon=2, token_ids=[4, 5])]},
    {"controls": [Lookahead(**AIM), Valence("negative", lexicon=LEXICON)]},
]


def requests(kinds):
    return [Request(tiny.random_prompt(13 + at), max_tokens=5, ignore_eos=True, **x) for at, x in enumerate(kinds)]


class NoLaunch:
    def __getitem__(self, grid):
        return lambda *arguments, **options: None


class Waits(TorchFunctionMode):
    """Treats the meta device as a GPU. Its tensors have no values, so any other read of one raises."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        on_device = bool(args) and isinstance(args[0], Tensor) and args[0].is_meta
        if on_device and (name == "cpu" or (name == "to" and "cpu" in args[1:2])):
            self.seen.append("read")
            return torch.ones(args[0].shape)
        result = func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__", "copy_") and on_device:
            given = [*(args[1] if isinstance(args[1], tuple) else args[1:2]), *args[2:]]
            blocking = any(isinstance(x, list) or (isinstance(x, Tensor) and x.is_cpu and x.ndim) for x in given)
        else:
            copied = name in ("to", "tensor", "as_tensor") and not on_device and result.is_meta
            blocking = name == "new_tensor" and on_device or copied and not kwargs.get("non_blocking")
        self.seen += [f"a blocking {name}"] * blocking
        return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test does this on the GPU")
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("kinds", [PLAIN, PLAIN + STEERED], ids=["plain", "steered"])
def test_on_a_device_that_cannot_be_read(monkeypatch, kinds, replayed):
    pytest.importorskip("triton")
    for part in ("sampling", "attention", "pplm"):
        module = importlib.import_module(f"tiltlm_kernels.{part}.in_triton")
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            monkeypatch.setattr(module, name, NoLaunch())
    monkeypatch.setattr(graphs, "_close", lambda *pair: True)
    monkeypatch.setattr(building, "Graphs", lambda _: graphs.Graphs(tiny.stand_in_recorder if replayed else None))
    model, settings = (
        tiny.model("llama"),
        loading.Settings(torch.device("meta"), torch.float32, "triton", 8, None, True, True),
    )
    with Waits() as waits:
        core = Core(model, tiny.tokenizer(), settings)
        for request in requests(kinds):
            core.enqueue(core.prepare(request), core.inbox, has_reader=True)
        while core.has_work:
            waits.seen.clear()
            core.step()
            assert [chunk.error for chunk in core.inbox if chunk.error] == []
            assert waits.seen == ["read"]


@pytest.mark.cuda
@pytest.mark.parametrize("kinds", [PLAIN, PLAIN + STEERED], ids=["plain", "steered"])
def test_on_a_gpu(kinds):
    engine = tiny.engine("llama", device="cuda")
    engine.generate(requests(kinds))  # the first graph of each kind is checked, which reads it
    for request in requests(kinds):
        engine.submit(request)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        while engine.has_work:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert [chunk.error for chunk in engine.step() if chunk.error] == []
            waits = [f"{x.filename}:{x.lineno}" for x in caught if "synchronizing" in str(x.message)]
            assert len(waits) == 1, waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
