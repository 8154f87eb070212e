"""Tests of presets: their files, how they combine with a request, their mistakes and reloading."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from tiltlm import Ban, Preset, Request, Steer, TiltError, Valence, Vector
from tiltlm.engine import core_of
from tiltlm.presets import MAX_PRESETS, Presets

SUPPORT = """\
system = '''You answer for a café.
Be brief.'''
temperature = 0.7
controls = [
    { type = "steer", vector = "files/warm.safetensors", strength = 4 },
    { type = "valence", target = "positive", lexicon = "files/words.csv#score", strength = 30 },
    { type = "ban", phrases = ["the"] },
]
"""
SYSTEM = {"role": "system", "content": "You answer for a café.\nBe brief."}
USER = {"role": "user", "content": "The lake"}
FIELDS = {"seed": 1, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    engine = tiny.engine(allow_paths=False)
    engine.register("calm", tiny.vector(seed=5))
    return engine


@pytest.fixture
def support(tmp_path, monkeypatch):
    """The path of a preset that names two files, in a folder other than the current one."""
    monkeypatch.chdir(tmp_path)
    (files := tmp_path / "shop" / "files").mkdir(parents=True)
    tiny.vector().save(files / "warm.safetensors")
    (files / "words.csv").write_text("word,score\nlake,1\nkey,-1\n")
    (path := Path("shop/support.toml")).write_text(SUPPORT, encoding="utf-8")
    return path


def tokens(engine, preset, **fields):
    return engine.generate(**preset.apply({"messages": [USER], **FIELDS, **fields}))[0].token_ids


def test_a_preset_gives_the_tokens_of_the_explicit_request(engine, support):
    controls = [Steer(tiny.vector(), 4), Valence("positive", lexicon="shop/files/words.csv", strength=30), Ban("the")]
    [explicit] = (free := tiny.engine()).generate(messages=[SYSTEM, USER], temperature=0.7, controls=controls, **FIELDS)
    assert tokens(free, Preset.load(support)) == tokens(engine, Presets({"a": support}, engine)["a"])
    assert tokens(free, Preset.load(support)) == explicit.token_ids != tokens(free, Preset({}))


def test_a_requests_fields_win_and_its_controls_add():
    ban, niwf = {"type": "ban", "phrases": ["a"]}, {"type": "niwf"}
    preset = Preset({"system": SYSTEM["content"], "temperature": 0.7, "top_p": 0.5, "controls": [ban]})
    own = {"messages": [USER], "temperature": 0, "top_p": None, "controls": [niwf]}
    assert preset.apply(own) == {"messages": [SYSTEM, USER], "temperature": 0, "top_p": 0.5, "controls": [ban, niwf]}
    assert own["messages"] == [USER] and own["controls"] == [niwf] and preset.controls == [ban]
    turns = [{"role": "system", "content": "Mine."}, USER]
    assert preset.apply({"messages": turns})["messages"] == turns
    assert preset.apply({"prompt": "A"}) == {"prompt": "A", "temperature": 0.7, "top_p": 0.5, "controls": [ban]}
    for name, bad in (("controls", "niwf"), ("messages", "Hi"), ("messages", [])):
        with pytest.raises(TiltError, match=name):
            Request.from_dict(preset.apply({"messages": [USER], name: bad}))


@pytest.mark.parametrize("name", ["a.TOML", "a.Json", "a"])
def test_a_bom_crlf_and_json_change_nothing(support, name):
    clean = Preset.load(support)
    text = SUPPORT if "TOML" in name else json.dumps({**clean.fields, "top_k": None}, indent=1, ensure_ascii=False)
    (path := support.with_name(name)).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Preset.load(path).apply({"messages": [USER]}) == clean.apply({"messages": [USER]})


MISTAKES = {
    "temperature = 0,7": r"not valid TOML.*line 1",
    '{"temperature": 1,}': r"not valid JSON.*line 1",
    '{"n": 1, "n": 2}': "'n' is given twice",
    " \n": "it is empty",
    "temprature = 1": "temprature: .*did you mean 'temperature'",
    'cache_salt = "a"': "cache_salt: a preset has no such field",
    "system = 3": "system must be text",
    "top_p = 2": "top_p must be at most 1",
    "max_tokens = 99999": "max_tokens: ",
    "stop_token_ids = [99999]": "stop_token_ids has token",
    '[controls]\ntype = "niwf"': "controls must be a list",
    'controls = [{ type = "niwf" }, { type = "bann" }]': r"controls\[1\].type: ",
    'controls = [{ type = "ban", phrase = "a" }]': r"controls\[0\].phrase: .*'phrases'",
    'controls = [{ type = "steer", vector = "absent.gguf" }]': r"controls\[0\].vector: there is no file .*shop.absent",
    'controls = [{ type = "steer", vector = "outside" }]': r"controls\[0\].vector: there is no file .*\['calm'\]",
    'controls = [{ type = "steer", vector = "wide" }]': r"controls\[0\].vector: .*width",
    'controls = [{ type = "steer", vector = "files/words.csv" }]': r"controls\[0\].vector: .*neither",
    'controls = [{ type = "steer", vector = "calm", layers = [40] }]': r"controls\[0\].layers: ",
    'controls = [{ type = "steer", vector = "nice" }]': r"controls\[0\].vector: there is no file",
    'controls = [{ type = "ban", phrases = "a" }, { type = "constraint", regex = "(" }]': r"controls\[1\].regex: ",
    'response_format = { type = "json_object", schema = { type = "thing" } }': "response_format: ",
    'num_beams = 2\ncontrols = [{ type = "guidance" }]': "num_beams works",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_a_mistake_names_the_file_and_the_field_and_a_reload_keeps_the_old_preset(engine, support, text, message):
    tiny.vector().save("outside")  # in the current folder, which is not the preset's
    Vector({0: torch.ones(7)}).save("shop/wide")
    support.write_text("n = 2")
    presets = Presets({"support": support}, engine)
    support.write_text(text)
    with pytest.raises(TiltError, match=f"support.toml: .*{message}") as at_start:
        Presets({"support": support}, engine)
    assert [str(error) for error in presets.reload()] == [str(at_start.value)]
    assert presets["support"].apply({}) == {"n": 2, "controls": []}


def test_a_model_refuses_what_it_cannot_do():
    engine = tiny.engine_for(tiny.seq2seq("bart"))
    with pytest.raises(TiltError, match=r"controls\[0\]: Guidance cannot run"):
        Preset({"controls": [{"type": "guidance"}]}).checked(engine)
    engine.tokenizer.chat_template, template = None, engine.tokenizer.chat_template
    try:
        with pytest.raises(TiltError, match="system: .*no chat template"):
            Preset({"system": "Be brief."}).checked(engine)
    finally:
        engine.tokenizer.chat_template = template


def test_a_reload_reads_the_named_files_again_and_one_mistake_holds_up_no_other_preset(engine, support):
    (other := Path("other.toml")).write_text("n = 2")
    presets = Presets({"other": other, "support": support}, engine)
    before = tokens(engine, presets["support"])
    tiny.vector(seed=3).save("shop/files/warm.safetensors")
    other.unlink()
    assert tokens(engine, presets["support"]) == before
    [error] = presets.reload()
    assert "other.toml" in str(error) and list(presets) == ["other", "support"]
    assert tokens(engine, presets["support"]) == tokens(tiny.engine(), Preset.load(support)) != before


def test_equal_controls_share_one_bias_row_and_one_grammar_and_read_no_file(engine, support, monkeypatch):
    regex = '{ type = "constraint", regex = "[a-z ]+q?" },\n]'
    support.write_text(SUPPORT.removesuffix("]\n") + regex, encoding="utf-8")
    presets = Presets({"a": support, "b": support}, engine)
    Path("shop").rename("moved")
    for slow in ("bias._compute_row", "constraint.control.rewrite_source", "ban.Automaton"):
        monkeypatch.setattr(f"tiltlm_engine.controls.{slow}", None)
    a, b = (core_of(engine).prepare(Request(**x.apply({"messages": [USER]}))) for x in presets.values())
    assert a.bias.terms[0].row is b.bias.terms[0].row and a.vectors[0].key == b.vectors[0].key


def test_a_probes_file_is_relative_to_the_preset_too(engine, support):
    probe = {"vector": "files/warm.safetensors", "layer": 0, "above": 0}
    fields = {"controls": [{"type": "probe", **probe}, {"type": "steer", "vector": "calm", "when": probe}]}
    reader, steer = Preset(fields, support).checked(engine).controls
    assert reader.vector is steer.when.vector and torch.equal(reader.vector.directions[0], tiny.vector().directions[0])
    assert probe["vector"] == "files/warm.safetensors"


def test_too_many_presets_are_refused_before_any_is_read(engine):
    with pytest.raises(TiltError, match="1,025 presets; the limit is 1,024"):
        Presets({str(number): "absent.toml" for number in range(MAX_PRESETS + 1)}, engine)
