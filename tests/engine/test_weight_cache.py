"""The cache of quantised weights: later starts reuse it, and it is never stale or damaged."""

import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
from safetensors import SafetensorError, safe_open

import tiny
from tiltlm import Engine
from tiltlm_engine.base.files import cache_folder
from tiltlm_engine.models.loader import cache, progress, safetensors_files, weights

FIELDS = {"max_tokens": 3, "ignore_eos": True, "seed": 0, "logprobs": 5}


@pytest.fixture
def quantise(monkeypatch):
    monkeypatch.setattr(weights, "quantise", spy := mock.Mock(wraps=weights.quantise))
    return spy


@pytest.fixture
def folder(tmp_path):
    return tiny.save_model(tmp_path / "model", tiny.model("llama"))


def run(name, **options):
    return Engine(name, **{"dtype": "float32", "weights": "int4"} | options).generate("The lake", **FIELDS)


def uncached(model):
    return tiny.engine_for(model, weights="int4").generate("The lake", **FIELDS)


def entries():
    return sorted(cache_folder().glob("weights/*.safetensors"))


@pytest.mark.parametrize(
    ("family", "settings"),
    tiny.slow_except([0, 2, 6], [("gpt2", {}), ("llama", {}), *tiny.NON_LLAMA_FAMILIES]),
)
def test_a_second_start_reads_no_matrix_and_gives_the_same_results(tmp_path, monkeypatch, quantise, family, settings):
    folder = tiny.save_model(tmp_path / "model", model := tiny.model(family, **settings))
    assert run(folder) == (expected := uncached(model))
    quantise.reset_mock()
    monkeypatch.setattr(safetensors_files, "_read_tensor", read := mock.Mock(wraps=safetensors_files._read_tensor))
    assert run(folder) == expected and not quantise.called
    keys = [call.args[1] for call in read.call_args_list]
    assert keys and not [key for key in keys if key.endswith(("_proj.weight", "embed_tokens.weight", "head.weight"))]
    with safe_open(entries()[0], "pt") as file:
        assert (file.metadata()["format"], file.metadata()["format_version"]) == ("tiltlm-weights", "1")
        assert "lm_head:values" in file.offset_keys() and "lm_head.weight" not in file.offset_keys()


def test_each_precision_has_an_entry_of_its_own_and_floats_have_none(folder, quantise):
    variants = [{}, {"weights": "int8"}, {"dtype": "bfloat16"}, {"weights": None}]
    first = [run(folder, **options) for options in variants]
    quantise.reset_mock()
    assert [run(folder, **options) for options in variants] == first and not quantise.called and len(entries()) == 3


def test_changed_weights_replace_the_entry_even_if_their_size_and_mtime_are_kept(folder):
    before, stat, model = run(folder), (file := folder / "model.safetensors").stat(), tiny.model("llama")
    model.model.layers[1].mlp.down_proj.weight.data.neg_()
    model.save_pretrained(folder)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size and before != run(folder) == uncached(model) and len(entries()) == 1


def test_a_changed_setting_that_is_folded_into_the_weights_replaces_the_entry(tmp_path):
    before = run(folder := tiny.save_model(tmp_path / "model", tiny.model("granite")))
    config = json.loads((folder / "config.json").read_text()) | {"residual_multiplier": 0.3}
    (folder / "config.json").write_text(json.dumps(config))
    assert before != run(folder) == uncached(tiny.model("granite", residual_multiplier=0.3))


def test_a_change_to_a_familys_source_replaces_the_entry(folder, monkeypatch, quantise):
    run(folder)
    quantise.reset_mock()
    read = cache.Path.read_bytes
    monkeypatch.setattr(cache, "_code_digest", cache._code_digest.__wrapped__)
    monkeypatch.setattr(cache.Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "llama.py"))
    run(folder)
    assert quantise.called


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_entry_follows_both_the_adapter_and_its_base(tmp_path, folder, quantise):
    def save_adapter(seed):
        base = type(tiny.model("llama")).from_pretrained(folder)
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        adapted.save_pretrained(tmp_path / "lora")
        return adapted.merge_and_unload()

    for seed in (0, 1):
        assert uncached(save_adapter(seed)) == (result := run(tmp_path / "lora")) != run(folder)
    quantise.reset_mock()
    assert run(tmp_path / "lora") == result and not quantise.called
    (model := tiny.model("llama")).model.layers[1].mlp.down_proj.weight.data.neg_()
    model.save_pretrained(folder)
    assert run(tmp_path / "lora") != result


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def flip_in(name):
    def damage(data):
        size = int.from_bytes(data[:8], "little")
        return flip(data, 8 + size + json.loads(data[8 : 8 + size])[name]["data_offsets"][0])

    return damage


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:100],
    "cut by a byte": lambda data: data[:-1],
    "the header's size": lambda data: flip(data, 6),
    "a matrix": flip_in("layers.0.self_attn.q_proj:values"),
    "a shape": flip_in("lm_head:shape"),
    "the embedding": flip_in("embed_tokens.weight"),
    "a name": lambda data: data.replace(b"layers.1.mlp.down", b"layers.3.mlp.down"),
    "a dtype": lambda data: data.replace(b'"U8"', b'"I8"'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(folder, caplog, quantise, damage):
    expected, [entry] = run(folder), entries()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert run(folder) == expected and "quantising again" in caplog.text
    quantise.reset_mock()
    assert run(folder) == expected and not quantise.called


def test_a_cache_folder_that_cannot_be_made_does_not_stop_a_load(folder, monkeypatch, caplog):
    monkeypatch.setenv("TILTLM_CACHE", str(folder / "config.json" / "cache"))
    assert run(folder) == uncached(tiny.model("llama")) and "were not cached" in caplog.text


def test_a_full_disk_does_not_stop_a_load_and_leaves_no_file(folder, monkeypatch, caplog):
    def fill_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(cache, "save_file", fill_disk)
    assert run(folder) == uncached(tiny.model("llama")) and "No space left" in caplog.text
    assert all(path.suffix == ".lock" for path in cache_folder().glob("weights/*"))


def test_of_two_loads_at_once_only_one_quantises(folder, quantise):
    expected, count = uncached(tiny.model("llama")), quantise.call_count
    with ThreadPoolExecutor(2) as pool:  # each opens the lock file itself, as a process would
        assert list(pool.map(run, [folder, folder])) == [expected, expected]
    assert quantise.call_count == 2 * count


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(folder, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    errors.isatty = lambda: is_terminal
    run(folder), run(folder)
    assert ("Quantising" in errors.getvalue()) == ("Reading quantised" in errors.getvalue()) == is_terminal
