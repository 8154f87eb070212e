"""Building, saving and loading a corpus index."""

import copy
import functools
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

import tiny
from tiltlm import NIWF, PPMI, Corpus, RequestError, TiltError, build_corpus, corpus_from_texts
from tiltlm_engine.assets.corpus import builder, loader
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import ARRAYS
from tiltlm_engine.text.vocabulary import Vocabulary

ROWS = ["The lake, at last. A café; calm.", 'He said "key"']
EXPECTED_CORPUS = corpus_from_texts(ROWS, tiny.tokenizer())
TEXT, QUOTED = "\n".join(ROWS), ['"' + row.replace('"', '""') + '"' for row in ROWS]
JSON_LINES = "\n".join(json.dumps({"id": 1, "Text": row}) for row in ROWS)


def assert_same_corpus(one, other):
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


def build_from_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return build_corpus(tmp_path / name, tiny.tokenizer())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff" + TEXT.replace("\n", "  \r\n\r\n")),
        ("a.txt", TEXT.replace(" ", "\xa0")),
        ("a.txt.gz", gzip.compress(TEXT.replace("\n", "\r").encode(), mtime=0)),
        ("A.JSONL.XZ", lzma.compress(JSON_LINES.encode())),
        ("a.jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n") + '\n{"text": null}'),
        ("a.csv", f"id,text\n1,{QUOTED[0]}\n2,{QUOTED[1]}\n"),
        ("a.csv", f"\ufeffMy export;\r\n;\r\n TEXT ;id\r\n{QUOTED[0]};1\r\n;\r\n\r\n{QUOTED[1]};2"),
        ("a.csv", f"text\n{TEXT}"),
        ("a.csv", f"id,text\n1,{QUOTED[0][:-1]}\n{QUOTED[1][1:]}"),
        ("a.tsv", f"id\ttext\n1\t{ROWS[0]}\n2\t{ROWS[1]}"),
    ],
)
def test_every_file_format_gives_the_same_corpus(tmp_path, name, content):
    assert_same_corpus(build_from_file(tmp_path, name, content), EXPECTED_CORPUS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n", "no text"),
        ("a.txt", TEXT.encode("utf-16"), "UTF-8"),
        ("a.txt", TEXT.encode("cp1252"), "UTF-8"),
        ("a.txt", "a" * (9 << 20), "line 1 is longer"),
        ("a.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "a.gz"),
        ("a.jsonl", JSON_LINES + "\n{", "line 3 is not JSON"),
        ("a.jsonl", '{"body": "x"}', "body.*--field"),
        ("a.csv", "id,body\n1,x", "id,body.*--field"),
        ("a.csv", "id,text\n1,x\n2,one, two", "line 3 has more cells"),
        ("a.csv", 'id,text\n1,"open\n2,x', "quote"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(TiltError, match=cause):
        build_from_file(tmp_path, name, content)


def test_a_folder_is_read_in_order_and_skipped_files_are_logged(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name, content in {"a.txt": ROWS[0], "b/c.md": ROWS[1], ".hidden": "x", "d.png": "x"}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert_same_corpus(build_corpus(tmp_path, tiny.tokenizer()), EXPECTED_CORPUS)
    assert "d.png" in caplog.text


def test_counts_do_not_depend_on_the_batch_size(monkeypatch):
    whole = corpus_from_texts(tiny.TEXT, tiny.tokenizer())
    monkeypatch.setattr(builder, "BATCH_CHARACTERS", 10)
    monkeypatch.setattr(builder, "MAX_CACHED_CHARACTERS", 60)
    assert_same_corpus(corpus_from_texts(tiny.TEXT, tiny.tokenizer()), whole)


@functools.cache
def vocabulary_of(kind):
    if "/" in kind:
        return Vocabulary(AutoTokenizer.from_pretrained(kind))
    tokenizer = tiny.sentencepiece_like() if kind == "sentencepiece" else copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["a b"] * (kind == "across spaces"))
    return Vocabulary(tokenizer)


REAL_TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize(
    "kind",
    [
        "bytes",
        "sentencepiece",
        "across spaces",
        *(pytest.param(x, marks=pytest.mark.checkpoint) for x in REAL_TOKENIZERS),
    ],
)
@given(words=st.lists(st.sampled_from(["a", "b", "'s", "the", "", "\t", "42", "é字", "x,", "-"]), max_size=12))
def test_token_counts_match_tokenising_whole_sentences(kind, words):
    sentence, tokenizer = " ".join(["a", *words, "b"]), vocabulary_of(kind).tokenizer
    counts = builder.count_texts([sentence], vocabulary_of(kind)).token_counts
    ids = tokenizer.encode(sentence if kind == "sentencepiece" else " " + sentence, add_special_tokens=False)
    np.testing.assert_array_equal(counts, np.bincount(ids, minlength=len(counts)))


def test_an_index_of_format_1_still_opens():
    corpus = Corpus.load(Path(__file__).parents[1] / "stored" / "corpus-v1.safetensors")
    assert corpus.sentences == 12 and match_context(corpus, ["database"], True).forms == {"database": 4, "databases": 1}
    engine = tiny.engine()
    fresh = corpus_from_texts(tiny.TEXT, tiny.tokenizer())
    [old] = engine.generate("A", controls=[NIWF(corpus), PPMI(corpus, "database")], seed=0, logprobs=3)
    [new] = engine.generate("A", controls=[NIWF(fresh), PPMI(fresh, "database")], seed=0, logprobs=3)
    assert old == new


def test_a_newer_or_damaged_index_is_refused(tmp_path):
    path = tmp_path / "index"
    EXPECTED_CORPUS.save(path)
    assert_same_corpus(Corpus.load(path), EXPECTED_CORPUS)
    with safe_open(path, "numpy") as file:
        save_file(load_file(path), tmp_path / "newer", file.metadata() | {"format_version": "99"})
    with pytest.raises(TiltError, match="version 99"):
        Corpus.load(tmp_path / "newer")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(TiltError, match="not a readable"):
        Corpus.load(path)


def test_a_failed_save_keeps_the_old_index(tmp_path, monkeypatch):
    def disk_full(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space")

    EXPECTED_CORPUS.save(tmp_path / "index")
    monkeypatch.setattr("tiltlm_engine.base.asset_file.save_file", disk_full)
    with pytest.raises(TiltError, match="no space"):
        EXPECTED_CORPUS.save(tmp_path / "index")
    assert_same_corpus(Corpus.load(tmp_path / "index"), EXPECTED_CORPUS)
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_another_tokenizers_index_is_refused():
    with pytest.raises(RequestError, match="tiny-300.*tiny-420"):
        tiny.engine().generate("The", controls=[NIWF(corpus_from_texts(ROWS, tiny.tokenizer(300)))])


@pytest.fixture
def count_files_calls(monkeypatch):
    calls = []
    count_files = loader.count_files
    monkeypatch.setattr(loader, "count_files", lambda *args: calls.append(args) or count_files(*args))
    return calls


def test_a_bad_file_is_read_once_for_many_requests(tmp_path, count_files_calls):
    (tmp_path / "a.jsonl").write_text(JSON_LINES + "\n{")
    results = tiny.engine().generate(["The"] * 3, controls=[NIWF(tmp_path / "a.jsonl")])
    assert ["line 3" in result.error.message for result in results] == [True] * 3 and len(count_files_calls) == 1


def test_a_corpus_is_cached_by_file_content(tmp_path, count_files_calls):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(tiny.TEXT)
        engine = tiny.engine()
        engine.generate("The", controls=[PPMI(tmp_path / name, "lake")])
    assert len(count_files_calls) == 1
    (tmp_path / "b.txt").write_text("Something else.")
    with pytest.raises(RequestError, match="occurs nowhere"):
        engine.generate("The", controls=[PPMI(tmp_path / "b.txt", "lake")])


def test_only_registered_names_work_when_paths_are_forbidden(tmp_path):
    path, engine = tmp_path / "a.txt", tiny.engine(allow_paths=False)
    path.write_text(tiny.TEXT)
    engine.register("notes", path)
    assert engine.generate("The", controls=[PPMI("notes", "lake")], min_tokens=1)[0].token_ids
    for control in (NIWF(path), PPMI(str(path), "lake")):
        with pytest.raises(RequestError, match="registered.*notes"):
            engine.generate("The", controls=[control])
