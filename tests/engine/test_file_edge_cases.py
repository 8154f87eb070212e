"""Ambiguous and damaged files: lexicons, corpora, labelled text, checkpoints, heads and vectors."""

import json
import logging
import random
import shutil
import textwrap
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tiny
from tiltlm import PPMI, Corpus, Engine, Head, Lexicon, TiltError, Valence, Vector, build_corpus, corpus_from_texts
from tiltlm.training.data import read_labelled
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import ARRAYS

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def write_file(write_file, caplog):
    """Also captures the INFO messages in which readers report their guesses."""
    caplog.set_level(logging.INFO, "tiltlm")
    return write_file


@pytest.mark.parametrize(
    ("table", "column_names"),
    [
        ("word,rank,happs\njoy,1,8.2\ndesk,2,5.1\ngrief,3,1.9\n", "'rank', 'happs'"),
        ("Wort;Rang;Wert\njoy;1;8,2\ndesk;2;5,1\ngrief;3;1,9\n", "'Rang', 'Wert'"),
        ("word rank happs\njoy 1 8.2\ndesk 2 5.1\ngrief 3 1.9\n", "'rank', 'happs'"),
        ("joy\t1\t8.2\ndesk\t2\t5.1\ngrief\t3\t1.9\n", "'2', '3'"),
        ("word,score,polarity\njoy,1,8.2\ndesk,2,5.1\ngrief,3,1.9\n", "'score', 'polarity'"),
    ],
)
def test_a_lexicon_with_several_numeric_columns_needs_a_column_choice(write_file, table, column_names):
    with pytest.raises(TiltError, match=f"choose among {column_names} with --lexicon-column"):
        Lexicon.load(path := write_file(table))
    expected = pytest.approx({"joy": 1, "desk": 3.2 / 6.3, "grief": 0})
    assert Lexicon.load(path, column=3).valences == expected
    assert Lexicon.load(f"{path}#{column_names.split()[1].strip(chr(39))}").valences == expected


@pytest.mark.parametrize("table", ["word,Count\njoy,70\ngrief,3\n", "".join(f"w{k},{k}\n" for k in range(1, 30))])
def test_a_count_or_a_rank_is_never_a_valence(write_file, table):
    with pytest.raises(TiltError, match="not plain which column"):
        Lexicon.load(write_file(table))


def test_a_lexicon_logs_its_guesses_and_a_request_can_name_its_column(write_file, caplog):
    Lexicon.load(write_file("Wort,Wert\nlake,8\nkey,2\n"))
    assert "line 1 as the header; column 'Wert' as the valences; 2 as the most negative and 8" in caplog.text
    path, engine = write_file("word,a,b\nlake,0.1,0.9\nkey,0.9,0.1\n"), tiny.engine()
    [positive] = engine.generate("A", seed=0, controls=[Valence("positive", lexicon=f"{path}#b")])
    [negative] = engine.generate("A", seed=0, controls=[Valence("negative", lexicon=f"{path}#a")])
    assert " lake" in positive.text and positive.text == negative.text


def test_a_typo_in_a_lexicons_first_row_is_not_taken_for_a_header(write_file):
    with pytest.raises(TiltError, match="line 1 is not a word and a number"):
        Lexicon.load(write_file("good,0.9x\nbad,0.1\ncalm,0.7\n"))


def random_paragraphs(count):
    rng, words = random.Random(0), [*tiny.TEXT.replace(".", "").lower().split(), "well-known"]

    def sentence():
        return " ".join(rng.choices(words, k=rng.randrange(6, 30))).capitalize() + rng.choice("..?")

    return [" ".join(sentence() for _ in range(rng.randrange(2, 8))) for _ in range(count)]


def assert_same_counts(one, other):
    assert one.sentences == other.sentences
    assert all(np.array_equal(getattr(one, name), getattr(other, name)) for name in ARRAYS)


@pytest.mark.parametrize("width", [50, 72, 100])
def test_wrapped_prose_has_the_counts_of_unwrapped(write_file, width):
    plain = corpus_from_texts(random_paragraphs(60), tiny.tokenizer())
    wrapped = [textwrap.fill(x, width) for x in random_paragraphs(60)]
    assert_same_counts(build_corpus(write_file("\n\n".join(wrapped), "a.txt"), tiny.tokenizer()), plain)
    assert_same_counts(corpus_from_texts(wrapped, tiny.tokenizer()), plain)


@pytest.mark.parametrize("ending", ["", " ."])
def test_a_file_with_one_text_per_line_is_not_unwrapped(write_file, ending):
    lines = [f"the database stores tables on disk and answers query {k}{ending}" for k in range(1200)]
    assert build_corpus(write_file("\n".join(lines), "a.txt"), tiny.tokenizer()).sentences == 1200


@pytest.mark.parametrize("marks", ['""', "()", "“”", "[]"])
def test_an_unclosed_quote_or_bracket_merges_no_sentences(marks):
    texts = [f"We {marks[k % 8 > 0] * (k % 4 == 0)}see it here. {text}" for k, text in enumerate(random_paragraphs(40))]
    apart, joined = (corpus_from_texts(parts, tiny.tokenizer()).sentences for parts in (texts, [" ".join(texts)]))
    assert 0.97 * apart <= joined <= 1.03 * apart


def test_a_context_matches_either_apostrophe_and_either_form_of_an_accent():
    text = "The doctor’s café is open. The doctor's bag. Nothing here."
    composed, decomposed = (corpus_from_texts(unicodedata.normalize(x, text), tiny.tokenizer()) for x in ("NFC", "NFD"))
    assert_same_counts(composed, decomposed)
    for context, sentences in (("doctor's", [0, 1]), ("doctor’s", [0, 1]), ("cafe\u0301", [0]), ("café", [0])):
        assert match_context(composed, [context], True).sentences.tolist() == sentences


ROWS = [("I like it", "0"), ('a "bad, sad day', "1"), ("fine", "0"), ("no", "1"), ("so so", "0")]


@pytest.mark.parametrize("columns", [("1", "2"), ("1", None)])
@pytest.mark.parametrize("header", ["", "text\tmood\tkey\n"])
def test_labelled_columns_can_be_chosen_by_number(write_file, caplog, columns, header):
    path = write_file(header + "".join(f"{text}\t{label}\tid{k}\n" for k, (text, label) in enumerate(ROWS)), "a.tsv")
    assert read_labelled(path, *columns) == ROWS
    assert ("column 2 as the label" in caplog.text) == (None in columns)
    with pytest.raises(TiltError, match="names or numbers with --text-column"):
        read_labelled(path)


def test_labelled_text_logs_its_guessed_columns_or_is_refused(write_file, caplog):
    assert read_labelled(write_file("Review,class\nfine,a\n")) == [("fine", "a")]
    assert "'Review' as the text" in caplog.text
    with pytest.raises(TiltError, match="'sentiment', 'topic'; choose with --label-column"):
        read_labelled(write_file("text,sentiment,topic\nfine,a,b\n"))
    with pytest.raises(TiltError, match="--label-column"):
        read_labelled(write_file("fine,a\ndull,b\n"))


def test_dotted_column_names_and_column_numbers_work_in_every_reader(write_file):
    path = write_file(json.dumps({"item": {"body": "The lake.", "kind": "a"}}), "a.jsonl")
    assert read_labelled(path, "item.body", "item.kind") == [("The lake.", "a")]
    for corpus in (
        build_corpus(path, tiny.tokenizer(), field="item.body"),
        build_corpus(write_file("2,The lake.\n"), tiny.tokenizer(), field="2"),
    ):
        assert_same_counts(corpus, corpus_from_texts("The lake.", tiny.tokenizer()))


@pytest.mark.parametrize("missing", ["lm_head.weight", ""])
def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, missing):
    tiny.save_model(tmp_path, tiny.model("llama"))
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in weights.items() if missing not in name}, path, {"format": "pt"})
    for options in ({}, {"weights": "int8"}):
        with pytest.raises(TiltError, match=f"lack the weight.*{missing}"):
            Engine(tmp_path, **options)


CORRUPTIONS = [
    lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    lambda data: data[:-400].ljust(len(data), b"\xff"),
    lambda data: data[:-9],
    lambda data: b"",
]


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_index_is_refused_with_a_short_message(tmp_path, corrupt, is_old):
    path = tmp_path / "a.safetensors"
    if is_old:
        shutil.copy(STORED / "corpus-v1.safetensors", path)
    else:
        corpus_from_texts(random_paragraphs(9), tiny.tokenizer()).save(path)
    assert Corpus.load(path).sentences
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(TiltError, match="it is damaged") as excinfo:
        tiny.engine().generate("A", controls=[PPMI(path, "lake")])
    assert len(str(excinfo.value)) < len(str(path)) + 100


@pytest.mark.parametrize(("asset_class", "make"), [(Head, tiny.head), (Vector, tiny.vector)])
def test_a_damaged_head_or_vector_is_refused(tmp_path, asset_class, make):
    make().save(path := tmp_path / "a")
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(TiltError, match="it is damaged"):
        asset_class.load(path)
