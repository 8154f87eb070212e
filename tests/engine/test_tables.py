"""A file that one reader takes, all take."""

import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tiltlm import Corpus, Head, Lexicon, TiltError, build_corpus, score_ratings, train_head
from tiltlm.batch.reading import Source
from tiltlm.evaluation.samples import read_samples
from tiltlm.training.labelled import read_labelled, read_texts
from tiltlm.word_lists import read_phrases, read_words
from tiltlm_engine.assets.corpus import opening as corpus
from tiltlm_engine.base import parsers
from tiltlm_engine.base.tables import open_table

COLUMNS = {
    "id": [1, 2, 3],
    "text": ["Warm, kind staff", 'A "cold"\ncafé', "Fine; really"],
    "prompt": ["Go away", "No, never", "Hush"],
    "label": [1, 0, 1],
    "word": ["calm", "storm", "lake"],
    "valence": [0.75, 0.25, 1.0],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


def delimited(separator, ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([COLUMNS, *map(dict.values, RECORDS)])
    return text.getvalue().replace("\n", ending).encode()


def parquet():
    pyarrow.parquet.write_table(pyarrow.table(COLUMNS), content := io.BytesIO())
    return content.getvalue()


FILES = {
    "a.csv": delimited(","),
    "titled.CSV": b"\xef\xbb\xbfReviews;;\r\n;;\r\n" + delimited(";", "\r\n").replace(b"0.", b"0,") + b";;;\r\n",
    "a.tsv.xz": lzma.compress(delimited("\t")),
    "a.jsonl.gz": gzip.compress("\n\n".join(map(json.dumps, RECORDS)).encode()),
    "a.json": json.dumps(RECORDS, indent=2).encode(),
    "a.parquet": parquet(),
}
READERS = {
    "batch": (lambda path: [row.fields["prompt"] for row in Source(path).rows()], COLUMNS["prompt"]),
    "texts": (read_texts, COLUMNS["text"]),
    "labelled": (read_labelled, list(zip(COLUMNS["text"], "101", strict=True))),
    "pairs": (
        lambda path: read_labelled(path, pair=("prompt", "word")),
        [(record[name], name) for record in RECORDS for name in ("prompt", "word")],
    ),
    "corpus": (lambda path: list(corpus.read_texts(path, "text", lambda count: None)), COLUMNS["text"]),
    "lexicon": (lambda path: Lexicon.load(path).valences, {"calm": 0.75, "storm": 0.25, "lake": 1}),
    "bag": (read_words, COLUMNS["word"]),
    "phrases": (lambda path: read_phrases(path.with_name(path.name + "#prompt")), COLUMNS["prompt"]),
    "samples": (lambda path: [sample.text for sample in read_samples(path, "").samples], COLUMNS["text"]),
}


@pytest.fixture
def file(tmp_path):
    def written(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return written


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_takes_every_format(file, reader, name):
    read, expected = READERS[reader]
    assert read(file(FILES[name], name)) == expected


@pytest.mark.parametrize("reader", ["batch", "texts", "labelled", "pairs", "samples"])
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_and_standard_input(monkeypatch, tmp_path, reader, name):
    reading, writing = os.pipe()
    os.write(writing, FILES[name])
    os.close(writing)
    monkeypatch.setattr(os, "dup", lambda descriptor: reading)
    assert READERS[reader][0](type(tmp_path)("-")) == READERS[reader][1]


def test_so_does_a_rating_sheet(file):
    key = {"format": "tiltlm-rating-key", "format_version": 1, "sets": ["a"], "pairs": False, "columns": ["fluency"]}
    key = file(json.dumps(key | {"items": {item: [[0, item, "0"]] for item in ("x1", "x2", "x3")}}), "key")
    sheet = file('[{"item": "x1", "Fluency": 2}, {"item": "x2", "fluency": 5.0}, {"item": "x3", "fluency": NaN}]', "a")
    assert score_ratings(sheet, key=key)["scales"]["fluency"]["sets"][0]["mean"]["value"] == 3.5


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.parquet", "a.safetensors"])
def test_a_git_lfs_pointer_says_to_fetch_the_file(file, name):
    others = Head.load, Corpus.load, lambda x: build_corpus(x, tiny.tokenizer()), lambda x: score_ratings(key=x)
    for read in (*(read for read, _ in READERS.values()), *others):
        with pytest.raises(TiltError, match=f"{name}: this is a Git LFS pointer.*git lfs pull"):
            read(file(POINTER, name))


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.sampled_from('a ,[]{}"\\é\ud800'), max_size=5),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab]"), VALUES), max_size=5), st.sampled_from([None, 1]))
def test_an_array_has_the_items_that_json_finds(records, indent):
    class Trickle(io.StringIO):
        def read(self, size):
            return super().read(3)

    text = json.dumps(records, indent=indent)
    assert repr(list(parsers.array_items(Trickle(text)))) == repr(json.loads(text))


def test_an_array_is_never_held_whole(file):
    path = file(json.dumps([{"text": "x" * 1000}] * 10_000), "a.json")
    tracemalloc.start()
    with open_table(path) as table:
        count = sum(1 for _ in table.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 1e6


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'Review, please\n"Well," she said\ntext', ["Review, please", '"Well," she said', "text"]),
        ("a.txt", "id\ttext\n1\tOne, two", ["One, two"]),
        ("a.csv", '"One, two"\nThree\nFour', ["One, two", "Three", "Four"]),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n2\tTwo', ["def f():\n\treturn 1", "Two"]),
        ("a.json", '["One, two", "Three"]', ["One, two", "Three"]),
        ("a.jsonl", '{"body": "One"}\n{"body": null}', ["One"]),
    ],
)
def test_texts_with_no_column_named(file, name, content, texts):
    assert read_texts(file(content, name)) == texts


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,body\n1,One"), ("a.json", '[{"id": 1, "body": "One"}]')])
def test_a_table_is_never_taken_for_lines_of_text(file, name, content, column):
    with pytest.raises(TiltError, match="needs one column named 'text'.*body.*--text-column"):
        read_texts(file(content, name), column)


PHRASES = ["well, actually", "a word, phrase", "apolog*"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ban.txt", "\ufeffwell,\xa0actually \r\n\r\na word, phrase\r\napolog*"),
        ("ban.txt", "Phrase\nwell, actually\na word, phrase\napolog*"),
        ("ban.csv", 'Our style guide\n\nweight;Phrase\n1;well, actually\n2;"a word, phrase"\n;\n3;apolog*'),
        ("ban.csv", '"well, actually"\n"a word, phrase"\napolog*'),
        ("ban.csv", '"well, actually",0.5\n"a word, phrase",1\napolog*,2'),
        ("ban.json", json.dumps(PHRASES)),
        ("ban.json", json.dumps([[phrase, 0.5] for phrase in PHRASES], indent=1)),
    ],
)
def test_phrases_keep_their_commas(file, name, content):
    assert read_phrases(file(content, name)) == PHRASES


@pytest.mark.parametrize("phrases", [["a word, phrase", "no"], ["in other words", "term", "no"]])
def test_no_phrase_of_a_plain_list_is_taken_for_a_header(file, phrases):
    assert read_phrases(file("\n".join(phrases), "ban.txt")) == phrases


@pytest.mark.parametrize("one", ["1.", "1.0", '"1,0"', "+1", "01", "1e+00", " 1 "])
def test_a_whole_number_is_one_label_however_it_is_spelled(file, one):
    assert read_labelled(file(f"text,label\na,1\nb,0\nc,{one}\n")) == [("a", "1"), ("b", "0"), ("c", "1")]


@pytest.mark.parametrize("missing", ["NaN", "#N/A", "NA", "n/a", "<NA>", "NULL", "None", "#VALUE!", "\\N", "-", "?"])
def test_a_missing_label_is_refused_with_its_line(file, missing):
    with pytest.raises(TiltError, match="line 3 has no label"):
        read_labelled(file(f"text,label\na,1\nb,{missing}\nc,0\n"))


def test_a_label_that_only_looks_missing_can_be_kept(file):
    path = file("text,label\na,none\nb,NA\nc,EU\n")
    assert [label for _, label in read_labelled(path, known_labels=["na"])] == ["none", "NA", "EU"]


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_python_refuses_a_missing_label_too(missing):
    with pytest.raises(TiltError, match="index 2 has no label"):
        train_head(tiny.engine(), ["a", "b", "c", "d"], [0.0, 1.0, missing, 1.0])


@pytest.mark.parametrize(
    ("content", "said"),
    [("text,stars\na,1\nb,0\nc,1\n", "no header names"), ("a,1\nb,0\nc,1\nd,1\nTotal,3\n", "line 5 is a total")],
)
def test_a_header_or_a_total_is_no_example(file, content, said):
    with pytest.raises(TiltError, match=said):
        read_labelled(file(content))


def test_labels_in_a_row_are_no_header_of_pairs(file):
    path = file("text,label,guess\na,good,bad\nb,bad,bad\n")
    assert read_labelled(path, pair=("good", "bad")) == [("a", "good"), ("b", "bad")]


def test_a_pair_that_lacks_a_side_is_left_out_whole(file, caplog):
    assert read_labelled(file("no\tyes\na\t\nb\tc\n", "a.tsv"), pair=("yes", "no")) == [("c", "yes"), ("b", "no")]
    assert "left out 1 of 2 pairs, which lack a side, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    ("values", "last"),
    [
        ([2, 3, 7, 8], "Total,20"),
        ([2, 3, 7, 8], "Grand total:,9"),
        ([-3, -2, 1, -1], "SUM,-5"),
        ([2, 3, 4, 5, 6, 7, 8], "Yhteensä,35"),
        ([2, 3, 4, 5, 6, 7, 8], "slip,75"),
        ([2, 3, 4, 5, 6, 7, 8], "missing,-99"),
    ],
)
def test_a_total_or_a_slip_does_not_stretch_a_lexicons_scale(file, values, last):
    table = "word,valence\n" + "".join(f"w{at},{value}\n" for at, value in enumerate(values)) + last
    with pytest.raises(TiltError, match=f"line {len(values) + 2}: '{last.split(',')[0]}' has .* outside the scale"):
        Lexicon.load(file(table))


def test_total_may_be_a_word_of_a_lexicon(file):
    assert Lexicon.load(file("grief,2\njoy,8\ntotal,5\n")).valences == {"grief": 0, "joy": 1, "total": 0.5}


@pytest.mark.parametrize("slip", ["NaN", "#DIV/0!", "about 7"])
def test_a_missing_number_in_the_first_row_is_no_header(file, slip):
    with pytest.raises(TiltError, match="line 1 is not a word and a number"):
        Lexicon.load(file(f"calm,{slip}\ngrief,2\njoy,8\n"))


def test_an_empty_cell_is_a_sample_only_if_a_batch_made_it(file):
    assert [x.text for x in read_samples(file("text,finish_reason\n,stop\n"), "").samples] == [""]
    with pytest.raises(TiltError, match='line 3 has no "text"'):
        read_samples(file("id,text\n1,One\nTotal,\n"), "")
