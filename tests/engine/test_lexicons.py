"""Reading lexicons, and mapping their words to token valences."""

import gzip

import pytest
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

import tiny
from tiltlm import PPLM, Lexicon, RequestError, TiltError
from tiltlm_engine.assets.lexicon import embedded_lexicon, token_valences
from tiltlm_engine.text.vocabulary import Vocabulary

EXPECTED = {"calm": 0.75, "null": 0.5, "lake": 1.0, "secret": 0.0}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v1.txt", "calm\t0.75\t0.1\t0.2\nnull\t0.5\t0.3\t0.4\nlake\t1\t0.5\t0.6\nsecret\t0\t0.7\t0.8\n"),
        (
            "v1.txt",
            "Word\tValence\tArousal\tDominance\ncalm\t.75\t0\t0\nnull\t.5\t0\t0\nlake\t1\t0\t0\nsecret\t0\t1\t1",
        ),
        ("v2.txt", "term\tvalence\tarousal\tdominance\ncalm\t.5\t0\t0\nnull\t0\t0\t0\nlake\t1\t0\t0\nsecret\t-1\t1\t1"),
        ("alone.txt.gz", "calm\t0.75\nnull\t0.5\nlake\t1\nsecret\t0\n"),
        ("a.csv", "\ufeffMy words, 2024\r\n\r\nWORD;Valence\r\nCalm;0,75\r\n;\r\nnull;0,5\r\nlake;1\r\nsecret;0\r\n"),
        ("a.csv", "Words 2024\nword,score\ncalm,2\nnull,0\nlake,4\nsecret,-4\n"),
        ("a.csv", ",Word,A.Mean.Sum,V.Mean.Sum\n1,calm,2,7\n2,null,2,5\n3,lake,2,9\n4,secret,2,1\n"),
        ("a.csv", '"0.75","calm"\n"0.5","null"\n"1","lake"\n"0","secret"\n'),
        ("a.txt", "# version 2\ncalm 0.75\nnull 0.5\nlake  1\nsecret 0\n"),
        ("a.json", '{"calm": 0.75, "null": 0.5, "lake": 1, "secret": 0}'),
    ],
)
def test_every_file_format_gives_the_same_lexicon(tmp_path, name, content):
    (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert Lexicon.load(tmp_path / name).valences == EXPECTED


def test_the_scale_comes_from_the_caller_or_the_header(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text('term\tvalence\tarousal\tdominance\na bit\t0.5\t0\t0\n"\t0\t0\t0\n')
    assert Lexicon.load(path).valences == {"a bit": 0.75, '"': 0.5}
    assert Lexicon.load(path, scale=(2, 0)).valences == {"a bit": 0.75, '"': 1}
    with pytest.raises(TiltError, match="'a bit' has 0.5, outside"):
        Lexicon.load(path, scale=(0, 0.1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "word and a number"),
        (b"calm\nlake\n", "word and a number"),
        (b"calm\t0.7\nlake\tnan\n", "line 2"),
        (b"calm\t0.7\n\nlake\n", "line 3"),
        (b"word,score\ncalm,0,7\nlake,0,9\n", "line 2 has more cells"),
        (b"word\tscore\ncalm\tNA\nlake\t0.9\n", "line 2"),
        (b"calm\tNaN\t0.1\t0.3\nlake\t0.9\t0.2\t0.3\n", "line 1"),
        (b"calm\tNaN\t0.1\nlake\t0.9\t0.2\n", "--lexicon-column"),
        (b"calm,0.7\nlake,0.9\nTotal,1.6\n", "'Total' has 1.6, outside"),
        (b"calm\t3\nlake\t3\n", "no scale"),
        ("calm\t0.7\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "words.csv").write_bytes(content)
    with pytest.raises(TiltError, match=f"words.csv.*{message}"):
        Lexicon.load(tmp_path / "words.csv")


def test_the_embedded_lexicon_matches_vader():
    scores, actual = SentimentIntensityAnalyzer().lexicon, embedded_lexicon().valences
    expected = {word: min(1, max(0, 0.5 + 0.168 * score)) for word, score in scores.items() if word.islower()}
    assert len(expected) > 7000 and {word: actual[word] for word in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.25, 0.25, 0.5]), ({"ignore_case": False}, [0.25, 1, 0.5]), ({"pieces": True}, [0.25, 0.25, 0.25])],
)
def test_ignore_case_and_pieces_select_the_tokens(options, expected):
    ids = [token for text in (" the", " The", "The", " lake") for token in tiny.tokenizer().encode(text)]
    valences = token_valences(Vocabulary(tiny.tokenizer()), Lexicon({"the": 0.25, "The": 1}, **options))
    assert valences[ids].tolist() == [*expected, 0.5]


def test_the_embedded_lexicon_only_warns_when_it_matches_no_token(caplog):
    valences = token_valences(Vocabulary(tiny.sentencepiece_like()), embedded_lexicon())
    assert valences.unique().tolist() == [0.5] and "no word of the embedded" in caplog.text


def test_registered_names_work_when_paths_are_forbidden(tmp_path):
    (path := tmp_path / "words.csv").write_text("word,valence\nlake,0.9\ncalm,0.8\n")
    tiny.head().save(tmp_path / "head")
    engine = tiny.engine(allow_paths=False)
    engine.register("words", path)
    engine.register("mood", tmp_path / "head")

    def run(**overrides):
        fields = {"head": "mood", "label": "positive", "threshold": "fixed", "lexicon": "words", "iterations": 1}
        forced = tiny.ForceTokens(tuple(tiny.tokenizer().encode(" lake")))
        return engine.generate("a", controls=[PPLM(**fields | overrides), forced], max_tokens=1, trace=True)

    assert run()[0].trace[0].steered_valence == 0.9
    for field, source in (("lexicon", path), ("head", str(tmp_path / "head")), ("head", "words")):
        with pytest.raises(RequestError, match=f"no {field} is registered"):
            run(**{field: source})
    with pytest.raises(RequestError, match="no word of the lexicon"):
        run(lexicon=Lexicon({"zyzzyva": 1}))
