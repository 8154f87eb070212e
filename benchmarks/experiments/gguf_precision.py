"""What running a GGUF file costs: the KL divergence from the float32 model, in tiltlm and in llama.cpp.

python benchmarks/experiments/gguf_precision.py TEXT LLAMA_CPP_SOURCES [--model NAME]

llama.cpp's own converter and quantiser write the files. That needs its sources, llama-cpp-python and sentencepiece.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers.utils import cached_file

from precision import distance, engine_logits, transformers_logits
from sentiment_report import markdown
from tiltlm import Engine
from tiltlm.training.data import read_texts
from tiltlm_engine.models.loader.pretrained import load_tokenizer

sys.path.append(str(Path(__file__).parents[1]))
import gguf_files
import llama_cpp_worker

TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]


def quantise(source, target, kind):
    llama = llama_cpp_worker._library()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("sources", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--passages", type=int, default=16, help="of 128 tokens, from the start of the text")
    options, rows, threads = parser.parse_args(), [], torch.get_num_threads()
    text, num_tokens = " ".join(read_texts(options.text)), options.passages * 128
    tokens = load_tokenizer(options.model).encode(text[: num_tokens * 20], verbose=False)[:num_tokens]
    if len(tokens) < num_tokens:
        parser.error(f"the text has {len(tokens)} tokens, and {num_tokens} are needed")
    passages = torch.tensor(tokens).view(-1, 128)
    exact = transformers_logits(options.model, torch.float32, passages)
    with gguf_files.spawn_worker() as pool, tempfile.TemporaryDirectory() as folder:
        os.environ["TILTLM_CACHE"] = folder
        checkpoint, floats = Path(cached_file(options.model, "config.json")).parent, Path(folder, "F32.gguf")
        converter = [sys.executable, options.sources / "convert_hf_to_gguf.py", checkpoint, "--outtype", "f32"]
        subprocess.run([*converter, "--outfile", floats], check=True, stderr=subprocess.DEVNULL)
        for kind in options.types:
            pool.submit(quantise, floats, path := Path(folder, f"{kind}.gguf"), kind).result()
            with Engine(path, dtype="float32") as engine:
                rows.append([kind, "tiltlm", *distance(exact, engine_logits(engine, passages))])
            futures = [pool.submit(llama_cpp_worker.logits, path, threads, x[:-1]) for x in passages.tolist()]
            rows.append([kind, "llama.cpp", *distance(exact, [torch.from_numpy(x.result()) for x in futures])])
    print(markdown(["File", "Run by", "KL, mean", "99th percentile", "Same likeliest token"], rows))


if __name__ == "__main__":
    main()
