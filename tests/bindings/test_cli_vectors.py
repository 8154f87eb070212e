"""Tests of the `vector` commands, and of the --vector and --against flags."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from tiltlm import Guidance, Steer, Vector, train_vector
from tiltlm.batch.digests import asset_references
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags

CALM, CODED = ["The lake was calm", "We walked by the water"], ["A cipher hides a message", "The key is long"]


def test_every_data_format_trains_the_same_vector_as_the_api_and_it_converts(run):
    expected = train_vector(tiny.engine(), CALM, CODED, steps=2).directions[1]
    Path("a.txt").write_text("\ufeff" + "\r\n\r\n".join(CALM))
    Path("b.txt").write_text("\n".join(CODED))
    rows = [*(f"{x};Calm" for x in CALM), *(f"{x};coded" for x in CODED), "A third kind;other"]
    Path("all.csv").write_text("\n".join(["text;label", *rows]))
    output = run("vector", "train", "toward=a.txt", "away=b.txt", "-o", "v", "--steps", 2, "--credit", "Ours")
    assert output.count("unsteered  ") == output.count("strength -1") == 2 and "examples: 2, 2" in output
    run("vector", "train", "all.csv", "--toward", "calm", "--away", "CODED", "-o", "v.gguf", "--steps", 2, "--json")
    run("vector", "convert", "v.gguf", "-o", "back")
    assert all(torch.equal(Vector.load(name).directions[1], expected) for name in ("v", "v.gguf", "back"))
    assert json.loads(run("vector", "show", "v", "--json"))["credit"] == "Ours"
    assert "model: not recorded" in run("vector", "show", "back")


def test_two_instructions_need_no_data(run):
    flags = ["--toward-prompt", "Be calm.", "--away-prompt", "Be loud.", "--steps", 1, "--json"]
    assert json.loads(run("vector", "train", *flags, "-o", "v"))["toward_prompt"] == "Be calm."


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train -o v", "give either DATA"),
        ("train -o v --toward-prompt x", "give either DATA"),
        ("train -o v good=notes.txt bad=notes.txt", "--toward and --away among ['bad', 'good']"),
        ("train -o v toward=notes.txt", "steer away from"),
        ("train -o notes.txt toward=notes.txt away=notes.txt", "is not a vector"),
        ("convert notes.txt -o v", "neither safetensors nor GGUF"),
    ],
)
def test_usage_errors_are_reported_and_nothing_is_written(run, flags, message):
    assert message in run("vector", *flags.split(), status=2)
    assert Path("notes.txt").read_text() == tiny.TEXT and not Path("v").exists()


def test_flags_steer_as_python_does(run):
    tiny.vector(0).save("a:1"), tiny.vector(1).save("b")
    flags = ["--vector", "a:1", "--vector", "b:-.5", "--strength", 3, "--seed", 0, "--json"]
    [expected] = tiny.engine().generate("The", controls=[Steer("a:1", 3), Steer("b", -0.5)], seed=0)
    assert json.loads(run("generate", "The", *flags)) == expected.to_dict()


def test_in_a_chat_against_is_a_users_turn(run):
    output = run("generate", "Be calm.", "--chat", "--against", "Be loud.", "--strength", 2, "--seed", 0, "--json")
    messages, against = ([{"role": "user", "content": text}] for text in ("Be calm.", "Be loud."))
    [expected] = tiny.engine().generate(messages=messages, controls=[Guidance(against, 2)], seed=0)
    assert json.loads(output) == expected.to_dict()


def test_a_sentiment_is_the_packaged_vector_with_a_sign():
    controls = ControlFlags(strength=2).controls(AttributeFlags("Negative", "steer"))
    assert controls == [{"type": "steer", "vector": "sentiment", "strength": -2}]
    assert not list(asset_references([*controls, {"type": "a plug-in's", "vector": "up"}]))


def test_a_batch_does_not_resume_with_another_vector(run):
    tiny.vector(0).save("v")
    run(*(job := ["batch", "notes.txt", "-o", "out.jsonl", "--vector", "v", "--max-tokens", 2]), "--limit", 1)
    tiny.vector(1).save("v")
    assert "whose content differs" in run(*job, status=2)


def test_bench_has_a_vector_for_random_weights(run):
    flags = "--random-weights --sentiment positive --method steer --rows 2 --new-tokens 2 --rounds 1 --no-peer --json"
    assert json.loads(run("bench", *flags.split()))["controls"][0]["type"] == "steer"
