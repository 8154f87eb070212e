"""Files that were once misread, or damaged without a word."""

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
from tiltlm.training.labelled import read_labelled
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import ARRAYS

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def file(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tiltlm")

    def written(text, name="a.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return written


@pytest.mark.parametrize(
    ("table", "listed"),
    [
        ("word,rank,happs\njoy,1,8.2\ndesk,2,5.1\ngrief,3,1.9\n", "'rank', 'happs'"),
        ("Wort;Rang;Wert\njoy;1;8,2\ndesk;2;5,1\ngrief;3;1,9\n", "'Rang', 'Wert'"),
        ("word rank happs\njoy 1 8.2\ndesk 2 5.1\ngrief 3 1.9\n", "'rank', 'happs'"),
        ("joy\t1\t8.2\ndesk\t2\t5.1\ngrief\t3\t1.9\n", "'2', '3'"),
        ("word,score,polarity\njoy,1,8.2\ndesk,2,5.1\ngrief,3,1.9\n", "'score', 'polarity'"),
    ],
)
def test_a_lexicon_with_several_columns_of_numbers_asks_which(file, table, listed):
    with pytest.raises(TiltError, match=f"choose among {listed} with --lexicon-column"):
        Lexicon.load(path := file(table))
    expected = pytest.approx({"joy": 1, "desk": 3.2 / 6.3, "grief": 0})
    assert Lexicon.load(path, column=3).valences == expected
    assert Lexicon.load(f"{path}#{listed.split()[1].strip(chr(39))}").valences == expected


@pytest.mark.parametrize("table", ["word,Count\njoy,70\ngrief,3\n", "".join(f"w{k},{k}\n" for k in range(1, 30))])
def test_a_count_or_a_rank_is_never_a_valence(file, table):
    with pytest.raises(TiltError, match="not plain which column"):
        Lexicon.load(file(table))


def test_a_lexicon_says_what_it_guessed_and_a_request_can_name_its_column(file, caplog):
    Lexicon.load(file("Wort,Wert\nlake,8\nkey,2\n"))
    assert "line 1 as the header; column 'Wert' as the valences; 2 as the most negative and 8" in caplog.text
    path, engine = file("word,a,b\nlake,0.1,0.9\nkey,0.9,0.1\n"), tiny.engine()
    texts = [
        engine.generate("A", seed=0, controls=[Valence(x, lexicon=f"{path}#{y}")])
        for x, y in (("positive", "b"), ("negative", "a"))
    ]
    assert " lake" in texts[0][0].text and texts[0][0].text == texts[1][0].text


def test_a_slip_in_a_lexicons_first_row_is_no_header(file):
    with pytest.raises(TiltError, match="line 1 is not a word and a number"):
        Lexicon.load(file("good,0.9x\nbad,0.1\ncalm,0.7\n"))


def prose(paragraphs):
    draw, words = random.Random(0), [*tiny.TEXT.replace(".", "").lower().split(), "well-known"]

    def sentence():
        return " ".join(draw.choices(words, k=draw.randrange(6, 30))).capitalize() + draw.choice("..?")

    return [" ".join(sentence() for _ in range(draw.randrange(2, 8))) for _ in range(paragraphs)]


def assert_same_counts(one, other):
    assert one.sentences == other.sentences
    assert all(np.array_equal(getattr(one, name), getattr(other, name)) for name in ARRAYS)


@pytest.mark.parametrize("width", [50, 72, 100])
def test_wrapped_prose_has_the_counts_of_unwrapped(file, width):
    plain, wrapped = corpus_from_texts(prose(60), tiny.tokenizer()), [textwrap.fill(x, width) for x in prose(60)]
    assert_same_counts(build_corpus(file("\n\n".join(wrapped), "a.txt"), tiny.tokenizer()), plain)
    assert_same_counts(corpus_from_texts(wrapped, tiny.tokenizer()), plain)


@pytest.mark.parametrize("ending", ["", " ."])
def test_a_text_a_line_still_counts_a_line_at_a_time(file, ending):
    lines = [f"the database stores tables on disk and answers query {k}{ending}" for k in range(1200)]
    assert build_corpus(file("\n".join(lines), "a.txt"), tiny.tokenizer()).sentences == 1200


@pytest.mark.parametrize("marks", ['""', "()", "“”", "[]"])
def test_an_unclosed_mark_swallows_no_sentences(marks):
    texts = [f"We {marks[k % 8 > 0] * (k % 4 == 0)}see it here. {text}" for k, text in enumerate(prose(40))]
    apart, joined = (corpus_from_texts(own, tiny.tokenizer()).sentences for own in (texts, [" ".join(texts)]))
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
def test_labelled_columns_by_number(file, caplog, columns, header):
    path = file(header + "".join(f"{text}\t{label}\tid{k}\n" for k, (text, label) in enumerate(ROWS)), "a.tsv")
    assert read_labelled(path, *columns) == ROWS
    assert ("column 2 as the label" in caplog.text) == (None in columns)
    with pytest.raises(TiltError, match="names or numbers with --text-column"):
        read_labelled(path)


def test_labelled_text_says_its_guess_or_refuses(file, caplog):
    assert read_labelled(file("Review,class\nfine,a\n")) == [("fine", "a")] and "'Review' as the text" in caplog.text
    with pytest.raises(TiltError, match="'sentiment', 'topic'; choose with --label-column"):
        read_labelled(file("text,sentiment,topic\nfine,a,b\n"))
    with pytest.raises(TiltError, match="--label-column"):
        read_labelled(file("fine,a\ndull,b\n"))


def test_dotted_names_and_numbers_serve_every_reader(file):
    path = file(json.dumps({"item": {"body": "The lake.", "kind": "a"}}), "a.jsonl")
    assert read_labelled(path, "item.body", "item.kind") == [("The lake.", "a")]
    for corpus in (
        build_corpus(path, tiny.tokenizer(), field="item.body"),
        build_corpus(file("2,The lake.\n"), tiny.tokenizer(), field="2"),
    ):
        assert_same_counts(corpus, corpus_from_texts("The lake.", tiny.tokenizer()))


@pytest.mark.parametrize("lost", ["lm_head.weight", ""])
def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, lost):
    tiny.model("llama").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in weights.items() if lost not in name}, path, {"format": "pt"})
    for options in ({}, {"weights": "int8"}):
        with pytest.raises(TiltError, match=f"lack the weight.*{lost}"):
            Engine(tmp_path, **options)


HARMS = [
    lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    lambda data: data[:-400].ljust(len(data), b"\xff"),
    lambda data: data[:-9],
    lambda data: b"",
]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_index_gets_one_short_line(tmp_path, harm, is_old):
    path = tmp_path / "a.safetensors"
    shutil.copy(STORED / "corpus-v1.safetensors", path) if is_old else corpus_from_texts(
        prose(9), tiny.tokenizer()
    ).save(path)
    assert Corpus.load(path).sentences
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(TiltError, match="it is damaged") as refusal:
        tiny.engine().generate("A", controls=[PPMI(path, "lake")])
    assert len(str(refusal.value)) < len(str(path)) + 100


@pytest.mark.parametrize(("kind", "made"), [(Head, tiny.head), (Vector, tiny.vector)])
def test_so_does_a_head_or_a_vector(tmp_path, kind, made):
    made().save(path := tmp_path / "a")
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(TiltError, match="it is damaged"):
        kind.load(path)
