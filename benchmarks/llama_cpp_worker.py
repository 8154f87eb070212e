"""llama.cpp's quantiser and logits, through llama-cpp-python's bindings to its C API.

It has a process of its own, since its threads would slow torch's in a shared one.
"""

import ctypes
import functools

import numpy as np

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
BATCH = 2048  # tokens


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
    return _library().llama_model_load_from_file(str(path).encode(), _library().llama_model_default_params())


@functools.cache
def _context(path, threads):
    llama = _library()
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_batch, options.flash_attn_type = 1024, BATCH, 0
    options.n_threads = options.n_threads_batch = threads
    return llama.llama_init_from_model(_model(path), options), llama.llama_batch_init(BATCH, 0, 1)


def steer(path, threads, directions):
    """Makes `logits` add these vectors, [layers - 1, H], from layer 1 on, as llama.cpp's tools pass a file's."""
    flat, (context, _) = np.ascontiguousarray(directions, np.float32), _context(path, threads)
    data, (last, width) = flat.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), flat.shape
    assert _library().llama_set_adapter_cvec(context, data, flat.size, width, 1, last) == 0


def logits(path, threads, tokens):
    llama, (context, batch) = _library(), _context(path, threads)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = token, i, 1, 0, True
    assert llama.llama_decode(context, batch) == 0
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_model(path)))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), vocab)).copy()
