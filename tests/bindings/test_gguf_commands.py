"""The commands take a GGUF file wherever they take a model."""

import json
import shutil

import pytest

import gguf_models
from batches import read_records, write_rows

MODEL = "--model", "x.gguf"


@pytest.fixture(autouse=True)
def model_file(run):
    shutil.copy(gguf_models.FOLDER / "llama.gguf", "x.gguf")


def test_a_corpus_counted_with_its_tokenizer_steers_it(run):
    run("corpus", "build", "notes.txt", "-o", "notes.safetensors", *MODEL)
    assert run("generate", "The", "--niwf-corpus", "notes.safetensors", "--max-tokens", 2, *MODEL).startswith("The")


def test_a_batch_job_resumes_after_the_file_moves_but_not_after_it_changes(run):
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--max-tokens", 2
    write_rows([{"prompt": "A"}])
    run(*job, *MODEL)
    write_rows([{"prompt": "A"}, {"prompt": "B"}])
    run(*job, "--model", shutil.move("x.gguf", "moved.gguf"))
    assert len(read_records()) == 2
    shutil.copy(gguf_models.FOLDER / "qwen3.gguf", "x.gguf")
    assert "a model whose files differ" in run(*job, *MODEL, status=2)


@pytest.mark.slow
def test_it_can_be_the_perplexity_model(run):
    write_rows([{"prompt": "The", "text": " lake is calm."}])
    assert json.loads(run("eval", "in.jsonl", "--perplexity-model", "x.gguf", "--json"))
