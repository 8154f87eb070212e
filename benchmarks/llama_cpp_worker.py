"""llama.cpp through llama-cpp-python's bindings to its C API, with no Python of its own in a step.

It has a process of its own, since its threads would slow torch's in a shared one.
"""

import ctypes
import functools
import itertools
import time
import weakref
from typing import NamedTuple

import numpy as np

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
BATCH = 2048  # tokens


class Settings(NamedTuple):
    flash_attention: bool
    unified_cache: bool  # one KV cache for all rows


DEFAULTS = Settings(False, False)


def candidate_settings(rows):
    """Returns the settings among which llama.cpp's fastest lies for this many rows."""
    return list(itertools.starmap(Settings, itertools.product((False, True), (False, True)[:rows])))


def quantise(source, target, weights):
    """Quantises a GGUF file, with llama.cpp's default type for the LM head."""
    llama = _library()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{KINDS[weights]}")
    assert llama.llama_model_quantize(str(source).encode(), str(target).encode(), ctypes.byref(options)) == 0


@functools.cache
def _library():
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _model(path):
    options = _library().llama_model_default_params()
    options.load_mode = _library().LLAMA_LOAD_MODE_NONE  # a mapped expert would be paged in during a timed step
    return _library().llama_model_load_from_file(str(path).encode(), options)


class _Context:
    """A context and its batch, which are freed with this object."""

    def __init__(self, path, threads, settings, rows):
        llama = _library()
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max = max(256 * rows, 1024), BATCH, rows
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type, options.kv_unified = int(settings.flash_attention), settings.unified_cache
        self.context, self.batch = (
            llama.llama_init_from_model(_model(path), options),
            llama.llama_batch_init(BATCH, 0, 1),
        )
        weakref.finalize(self, llama.llama_free, self.context)
        weakref.finalize(self, llama.llama_batch_free, self.batch)


_last_context = functools.lru_cache(1)(_Context)  # only one is kept, since a hybrid's state for 32 rows is large


def _context(path, threads, settings=DEFAULTS, rows=1):
    kept = _last_context(path, threads, settings, rows)
    return kept.context, kept.batch


def _decode(context, batch, entries):
    """Runs one forward pass. Each entry is a token, its position, its row, and whether it needs logits."""
    batch.n_tokens = len(entries)
    for i, (token, position, row, needs_logits) in enumerate(entries):
        batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = token, position, row, needs_logits
        batch.n_seq_id[i] = 1
    assert _library().llama_decode(context, batch) == 0


def generate(path, threads, settings, prompts, tokens):
    """Returns the seconds to sample `tokens` tokens for each prompt, unsteered and with top-k 50."""
    llama, (context, batch) = _library(), _context(path, threads, settings, len(prompts))
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    sampler, length = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params()), len(prompts[0])
    for part in (llama.llama_sampler_init_top_k(50), llama.llama_sampler_init_dist(0)):
        llama.llama_sampler_chain_add(sampler, part)
    started = time.perf_counter()
    entries = [(x, i, row, i == length - 1) for row, prompt in enumerate(prompts) for i, x in enumerate(prompt)]
    for position in range(length, length + tokens):
        _decode(context, batch, entries)
        sampled = [llama.llama_sampler_sample(sampler, context, i) for i, entry in enumerate(entries) if entry[3]]
        entries = [(token, position, row, True) for row, token in enumerate(sampled)]
    seconds = time.perf_counter() - started
    llama.llama_sampler_free(sampler)
    return seconds


def steer(path, threads, directions):
    """Makes `logits` add these vectors, [layers - 1, H], from layer 1 on, as llama.cpp's tools pass a file's."""
    flat, (context, _) = np.ascontiguousarray(directions, np.float32), _context(path, threads)
    data, (last, width) = flat.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), flat.shape
    assert _library().llama_set_adapter_cvec(context, data, flat.size, width, 1, last) == 0


def logits(path, threads, tokens):
    llama, (context, batch) = _library(), _context(path, threads)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    _decode(context, batch, [(token, i, 0, True) for i, token in enumerate(tokens)])
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_model(path)))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), vocab)).copy()
