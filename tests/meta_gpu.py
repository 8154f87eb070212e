"""A fake GPU on torch's meta device, which runs the engine at any size and counts launches and transfers."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves

from replay import OpInterceptor, aten
from tiltlm import Lexicon
from tiltlm.bench.random_models import SHAPES, SIZES, synthetic_tokenizer
from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.core import Core
from tiltlm_engine.runners import model_runner

META = torch.device("meta")
TENSORS_PER_LAUNCH = 64  # of torch's multi-tensor copy
tokenizer = functools.cache(synthetic_tokenizer)


class MetaGpu(OpInterceptor):
    """Tensors have no values, so a download gives ones. Any other read raises, as does a blocking upload."""

    def __init__(self, on_launch=None):
        super().__init__()
        self.on_launch = on_launch
        self.eager, self.in_graphs = Counter(), Counter()  # by operation
        self.uploaded_bytes = self.downloads = self.replays = 0
        self.strict, self._counts = False, self.eager

    def reset_counts(self):
        self.eager.clear()
        self.in_graphs.clear()
        self.uploaded_bytes = self.downloads = self.replays = 0

    def on_operation(self, func, args, kwargs):
        """Counts and runs a torch operation. Once `strict`, asserts that uploads are async and outside captures."""
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_host, device = [x for x in tensors if x.is_cpu and x.ndim], kwargs.get("device")
        if not (any(x.is_meta for x in tensors) or device == META):
            return func(*args, **kwargs)
        if func is aten._foreach_copy_.default:
            self._counts[func.name()] += -(-len(args[0]) // TENSORS_PER_LAUNCH)
        elif "empty" not in func.name():
            self._counts[func.name()] += 1
        if func is aten._to_copy.default and device and device.type == "cpu":
            self.downloads += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if on_host and self.strict:
            is_copy = func in (aten._to_copy.default, aten.copy_.default)
            assert is_copy and (kwargs.get("non_blocking") or args[2:] == (True,)), f"{func} waits for a host tensor"
            assert self._counts is self.eager, "a capture cannot take a tensor from the host"
        self.uploaded_bytes += sum(x.nbytes for x in on_host)
        return func(*args, **kwargs)

    def on_kernel(self, kernel, grid, *args, **options):
        assert all(x.is_meta for x in tree_leaves(args) if isinstance(x, torch.Tensor)) and min(grid) > 0
        self._counts[kernel.fn.__name__] += 1
        if self.on_launch:
            self.on_launch(kernel, grid, *args, **options)

    def record(self, work, pool):
        """Returns a replay function, which only adds the operations of `work` to `in_graphs`, and the results."""
        self._counts = counts = Counter()
        try:
            results = work()
        finally:
            self._counts = self.eager

        def replay():
            self.replays += 1
            self.in_graphs.update(counts)

        return replay, results

    def release(self, pool):
        pass

    @contextlib.contextmanager
    def make_core(
        self,
        name,
        dtype=torch.bfloat16,
        max_batch=32,
        graphs=True,
        weights=None,
        speculate=False,
        cache_memory=1 << 34,
        **overrides,
    ):
        """Yields a `Core` on this fake GPU, for the benchmark's model shape of this name."""
        sizes, extra_fields = SHAPES[name]
        fields = dict(zip(SIZES, sizes, strict=True)) | extra_fields | {"bos_token_id": 0, "eos_token_id": 0}
        hf_config = transformers.AutoConfig.for_model(**fields | overrides)
        with META:
            model = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=dtype)
        config = EngineConfig(
            META, dtype, "triton", max_batch, cache_memory, True, graphs, weights=weights, speculate=speculate
        )
        with mock.patch.object(model_runner, "default_recorder", lambda device, backend: self), self.intercept():
            core = Core(model.eval(), tokenizer(model.config.vocab_size), config)
            self.strict = True
            yield core


def submit(core, requests):
    for request in requests:
        core.add_request(core.prepare(request), core.outbox, streams=False)


def step(core):
    core.step()
    assert [chunk.error for chunk in core.outbox if chunk.error] == []


def lexicon(seed=0):
    return Lexicon({word: (index + seed) % 5 / 4 for index, word in enumerate("abcdefg")})
