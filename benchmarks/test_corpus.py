"""Indexing a corpus beside tokenising it alone. Needs `--corpus FILE`."""

import itertools
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from prompts import TOPICS
from tiltlm import PPMI, Corpus, Scope, build_corpus
from tiltlm_engine.assets.corpus.loader import read_texts
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def corpus_path(request):
    return request.config.getoption("--corpus") or pytest.skip("needs --corpus FILE")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def test_indexing(time_against, corpus_path, tokenizer, tmp_path):
    lines = list(read_texts(corpus_path, "text", lambda read: None))

    def tokenise_alone():  # at its best: from memory, in batches on all cores, with no offsets
        tokens = 0
        for start in range(0, len(lines), 1000):
            batch = lines[start : start + 1000]
            encoded = tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            tokens += sum(len(encoding.ids) for encoding in encoded)
        return tokens

    time_against(
        lambda: build_corpus(corpus_path, tokenizer).save(tmp_path / "index"), tokenise_alone, 2, warm_up=False
    )


def test_peak_memory_and_a_new_context(benchmark, note, corpus_path, tokenizer, tmp_path):
    index = tmp_path / "index"
    # The child reads its own high-water mark: getrusage would report this process's, which a fork inherits.
    program = "import atexit, tiltlm.cli; atexit.register(lambda: print(open('/proc/self/status').read())); "
    command = [sys.executable, "-c", program + "tiltlm.cli.main()", "corpus", "build", corpus_path, "-o", index]
    status = subprocess.check_output(command, text=True)
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024

    corpus, vocabulary = Corpus.load(index), Vocabulary(tokenizer)
    scope, contexts = Scope(vocabulary, Assets(vocabulary)), itertools.chain(TOPICS.values(), ["learning", "the"])
    benchmark.pedantic(lambda: PPMI(corpus, next(contexts)).bias_row(scope), rounds=len(TOPICS) + 2)
    note(
        f"the command's peak memory is {peak / 1e6:,.0f} MB, and its index {index.stat().st_size / 1e6:.0f} MB; "
        f"a new context takes {benchmark.stats['median']:.2f} s, at worst {benchmark.stats['max']:.2f} s"
    )
