"""What the cache of quantised weights saves: the time and memory of a first start and of a second, on Linux.

python benchmarks/experiments/startup.py MODEL [--weights int4]

Each start is a process of its own. It counts as idle once it has imported the libraries and the model's classes, and
is measured from there. Memory is the resident set, mapped files included, after 32 tokens have been generated.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def start(name, weights):
    """Returns the seconds of the imports and of the load, and the megabytes above idle: after it, and at the peak."""
    started = time.perf_counter()
    import transformers

    from tiltlm import Engine

    _ = transformers.LlamaForCausalLM, transformers.AutoTokenizer  # transformers imports most of itself on first use
    imported, idle = time.perf_counter(), megabytes("VmRSS")
    engine = Engine(name, weights=weights)
    loaded = time.perf_counter()
    engine.generate("The lake", max_tokens=32, ignore_eos=True, seed=0)
    return imported - started, loaded - imported, megabytes("VmRSS") - idle, megabytes("VmHWM") - idle


def tokenizer_megabytes(name):
    """Returns what the tokenizer alone adds to an idle process."""
    import transformers

    from tiltlm_engine.models.loader.pretrained import load_tokenizer
    from tiltlm_engine.text.vocabulary import Vocabulary
    from tiltlm_kernels.huge_pages import trim_heap

    _ = transformers.LlamaForCausalLM, transformers.AutoTokenizer
    idle, _vocabulary = megabytes("VmRSS"), Vocabulary(load_tokenizer(name))
    trim_heap()
    return megabytes("VmRSS") - idle


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def matrix_megabytes(path):
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return sum(file.get_tensor(name).nbytes for name in file.offset_keys() if ":" in name) / 1e6


def main():
    from sentiment_report import markdown  # here, since it imports torch, and each start imports this module

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=["int8", "int4"])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as os.environ["TILTLM_CACHE"]:
        for label in ("First", "Second"):
            imports, load, memory, peak = in_new_process(start, options.model, options.weights)
            rows.append([label, f"{imports:.1f}", f"{load:.2f}", f"{memory:,.0f}", f"{peak:,.0f}"])
        [entry] = Path(os.environ["TILTLM_CACHE"]).glob("weights/*.safetensors")
        print(
            f"Quantised matrices: {matrix_megabytes(entry):,.0f} MB. Their file: {entry.stat().st_size / 1e6:,.0f} MB."
        )
    print(f"The tokenizer: {in_new_process(tokenizer_megabytes, options.model):,.0f} MB.")
    print(markdown(["Start", "Imports, s", "Loading, s", "Above idle, MB", "At the peak, MB"], rows))


if __name__ == "__main__":
    main()
