"""What fewer bits cost: the KL divergence of the next token's distribution from transformers' in float32.

python benchmarks/experiments/precision.py TEXT [--dtype float32 --weights int8 int4]

The peer is transformers in the same dtype or, with --weights, llama.cpp. That needs llama-cpp-python and gguf.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sentiment_report import markdown
from tiltlm import Engine, Request, StepControl
from tiltlm.training.data import read_texts
from tiltlm_engine.models.loader.pretrained import load_model, load_tokenizer

MODELS = ["openai-community/gpt2", "openai-community/gpt2-medium", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@dataclass(frozen=True, eq=False)
class TeacherForcing(StepControl):
    """Makes the engine decode a text, and keeps each step's logits."""

    tokens: list[int]
    seen: list[torch.Tensor] = field(default_factory=list)

    def adjust(self, logits, rows):
        self.seen.append(logits[0].cpu())
        forced = torch.full_like(logits, -torch.inf)
        forced[0, self.tokens[len(self.seen)]] = 0
        return forced


def engine_logits(engine, passages):
    controls = [TeacherForcing(tokens) for tokens in passages.tolist()]
    length = passages.shape[1] - 1
    engine.generate([Request(x.tokens[:1], controls=[x], max_tokens=length, ignore_eos=True) for x in controls])
    return [torch.stack(control.seen) for control in controls]


def transformers_logits(name, dtype, passages):
    model = load_model(name, dtype)
    return [model(tokens[None, :-1]).logits[0] for tokens in passages]


def llama_cpp_logits(name, weights, passages):
    """Yields llama.cpp's name for each weight format, and its logits for the passages."""
    sys.path.append(str(Path(__file__).parents[1]))
    import gguf_files
    import llama_cpp_worker

    with gguf_files.spawn_worker() as pool, tempfile.TemporaryDirectory() as folder:
        paths = gguf_files.quantised_files(load_model(name, torch.float32), Path(folder), pool)
        threads = torch.get_num_threads()
        for kind in weights:
            futures = [pool.submit(llama_cpp_worker.logits, paths[kind], threads, x[:-1]) for x in passages.tolist()]
            yield llama_cpp_worker.KINDS[kind], [torch.from_numpy(future.result()) for future in futures]


def distance(exact, rounded):
    """Returns table cells: the KL divergence's mean and 99th percentile, and how often the argmax agrees."""
    divergences, same = [], []
    for one, other in zip(exact, rounded, strict=True):
        p, q = one[:, : other.shape[1]].double().log_softmax(1), other.double().log_softmax(1)
        divergences.append((p.exp() * (p - q)).sum(1))
        same.append(p.argmax(1) == q.argmax(1))
    divergences, same = torch.cat(divergences), torch.cat(same).float()
    return [f"{divergences.mean():.2g}", f"{divergences.quantile(0.99):.2g}", f"{same.mean():.1%}"]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--weights", nargs="+", choices=["int8", "int4"])
    parser.add_argument("--kv-cache-dtype", help="of tiltlm alone")
    parser.add_argument("--passages", type=int, default=16, help="of 128 tokens, from the start of the text")
    options, rows = parser.parse_args(), []
    text, num_tokens = " ".join(read_texts(options.text)), options.passages * 128
    for name in options.models:
        tokens = load_tokenizer(name).encode(text[: num_tokens * 20], verbose=False)[:num_tokens]
        if len(tokens) < num_tokens:
            parser.error(f"the text has {len(tokens)} tokens, and {num_tokens} are needed")
        passages = torch.tensor(tokens).view(-1, 128)
        exact = transformers_logits(name, torch.float32, passages)
        for weights in options.weights or [None]:
            with Engine(name, dtype=options.dtype, weights=weights, kv_cache_dtype=options.kv_cache_dtype) as engine:
                cells = distance(exact, engine_logits(engine, passages))
                rows.append([name, f"tiltlm {weights or ''}".strip(), *cells])
        if not options.weights:
            rows.append([name, "transformers", *distance(exact, transformers_logits(name, engine.dtype, passages))])
            continue
        for kind, logits in llama_cpp_logits(name, options.weights, passages):
            rows.append([name, f"llama.cpp {kind}", *distance(exact, logits)])
    print(markdown(["Model", f"In {options.dtype}", "KL, mean", "99th percentile", "Same likeliest token"], rows))


if __name__ == "__main__":
    main()
