"""Steering vector files, in safetensors and GGUF, and a GGUF vector applied by llama.cpp."""

import importlib.util
import logging
import pickle
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import gguf_files
import llama_cpp_worker
import tiny
from tiltlm import Probe, Request, RequestError, Steer, TiltError, Vector
from tiltlm.engine import core_of

STORED = Path(__file__).parents[1] / "stored"
each_file_format = pytest.mark.parametrize("name", ["vector.safetensors", "vector.GGUF"])


def vectors_equal(one, other):
    return one.layers == other.layers and all(map(torch.equal, one.directions.values(), other.directions.values()))


def write_repeng_gguf(path, directions, architecture="controlvector"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "gpt2")
    writer.add_uint32("controlvector.layer_count", len(directions))
    for name, direction in directions.items():
        writer.add_tensor(name, direction)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@each_file_format
def test_a_saved_vector_loads_unchanged_and_gives_the_same_text(tmp_path, name):
    vector, engine = tiny.vector(0, [1]), tiny.engine()
    vector.save(path := tmp_path / name)
    engine.register("named", path)
    assert vectors_equal(Vector.load(path), vector) and vectors_equal(pickle.loads(pickle.dumps(vector)), vector)
    texts = {engine.generate("The", controls=[Steer(x, 3)], seed=0)[0].text for x in (vector, path, "named")}
    assert len(texts) == 1 and engine.generate("The", seed=0)[0].text not in texts
    assert list(tmp_path.iterdir()) == [path]


def test_the_stored_file_of_format_1_opens():
    vector = Vector.load(STORED / "vector-v1.safetensors")
    assert vectors_equal(vector, tiny.vector(0)) and (vector.model, vector.training) == ("tiny", {"examples": 2})
    tiny.engine().register("old", vector)


def two_sided_vector():
    return Vector(tiny.vector(0).directions, {"examples": 2}, opposite=tiny.vector(1).directions)


def test_the_stored_file_of_format_2_opens():
    vector = Vector.load(STORED / "vector-v2.safetensors")
    assert vectors_equal(vector, tiny.vector(0)) and vectors_equal(vector.opposite, tiny.vector(1))
    assert vectors_equal(Vector.load(f"{STORED}/vector-v2.safetensors#1").opposite, Vector({1: vector._opposite[1]}))


def test_only_a_vector_with_an_opposite_needs_format_2_and_gguf_keeps_one_side(tmp_path, caplog):
    for vector, version in (tiny.vector(0), "1"), (two_sided_vector(), "2"):
        vector.save(path := tmp_path / "v")
        assert safe_open(path, "pt").metadata()["format_version"] == version
        assert vectors_equal(Vector.load(path).opposite, vector.opposite)
    vector.opposite.save(path := tmp_path / "v.gguf")
    assert torch.equal(Vector.load(path).directions[1], tiny.vector(1).directions[1]) and "one side" in caplog.text
    with pytest.raises(TiltError, match="same blocks and width"):
        Vector({0: torch.ones(4)}, opposite={1: torch.ones(4)})


def test_a_negative_strength_adds_the_opposite_and_ablation_and_probes_take_the_axis():
    vector, engine, (one, other) = two_sided_vector(), tiny.engine(), (tiny.vector(x).directions for x in (0, 1))
    axis = Vector({layer: one[layer] - other[layer] for layer in one})
    cases = [(Steer(vector, 2), Steer(Vector(one), 2)), (Steer(vector, -2), Steer(Vector(other), 2))]
    cases += [[Steer(x, mode="ablate") for x in (vector, axis)], [Probe(x, layer=1) for x in (vector, axis)]]
    requests = [Request("The", controls=[x], seed=0, logprobs=0, max_tokens=5) for case in cases for x in case]
    samples = engine.generate(requests)  # in one batch, where both sides share the table of vectors
    for ours, expected in zip(samples[::2], samples[1::2], strict=True):
        assert ours.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)
    assert samples[-2].readings[0] == pytest.approx(samples[-1].readings[0], abs=1e-4)


def test_a_vector_copies_its_tensors():
    source = torch.ones(32)
    vector = Vector({np.int64(1): source, 0: np.zeros(32)})
    source += 1
    vector.directions[1] += 1
    assert vector.layers == [0, 1] and vector.directions[1].tolist() == [1] * 32


def test_gguf_layer_0_is_read_but_dropped_on_saving_with_a_warning(tmp_path, caplog):
    directions = {"direction.1": np.ones(32, np.float16), "direction.0": np.arange(32, dtype=np.float32)}
    vector = Vector.load(write_repeng_gguf(tmp_path / "in.gguf", directions))
    assert vector.directions[0].tolist() == list(range(32)) and vector.directions[1].tolist() == [1] * 32
    with caplog.at_level(logging.WARNING):
        vector.save(tmp_path / "out.gguf")
    [tensor] = (reader := gguf.GGUFReader(tmp_path / "out.gguf")).tensors
    assert (tensor.name, tensor.tensor_type.name, tensor.data.tolist()) == ("direction.1", "F32", [1] * 32)
    assert reader.get_field("general.architecture").contents() == "controlvector" and "block 0" in caplog.text
    with pytest.raises(TiltError, match="no other"):
        tiny.vector(0, [0]).save(tmp_path / "out.gguf")
    assert Vector.load(tmp_path / "out.gguf").layers == [1]


@each_file_format
def test_a_file_truncated_at_any_byte_is_refused(tmp_path, name):
    tiny.vector(0, [1]).save(path := tmp_path / name)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(TiltError, match="cut off" if size > 8 else "not a readable vector"):
            Vector.load(path)


@each_file_format
def test_nan_in_a_file_is_refused(tmp_path, name):
    Vector({1: torch.full((32,), 7.0)}).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes().replace(struct.pack("f", 7), struct.pack("f", torch.nan), 1))
    with pytest.raises(RequestError, match="block 1 holds NaN" if name.endswith("GGUF") else "damaged"):
        tiny.engine().generate("The", controls=[Steer(path)])


@pytest.mark.parametrize("kind", ["F64", "F16", "BF16", "Q8_0"])
def test_a_gguf_vector_loads_in_any_precision(tmp_path, kind):
    values, kind = np.arange(-127, 129, 8.0), gguf.GGMLQuantizationType[kind]  # exact in each
    writer = gguf.GGUFWriter(path := tmp_path / "in.gguf", "controlvector")
    data = values if kind.name == "F64" else gguf.quantize(values.astype(np.float32), kind)
    writer.add_tensor("direction.1", data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert Vector.load(path).directions[1].tolist() == values.tolist()


def test_our_gguf_has_the_model_hint_that_repeng_requires(tmp_path):
    named = Vector.load(STORED / "vector-v1.safetensors")
    for vector, hint in ((named, named.model), (tiny.vector(layers=[1]), "unknown")):
        vector.save(tmp_path / "out.gguf")
        assert gguf.GGUFReader(tmp_path / "out.gguf").get_field("controlvector.model_hint").contents() == hint


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no vector file"),
        (lambda path: path.write_text("0.5 0.25"), "neither safetensors nor GGUF"),
        (lambda path: path.write_text(tiny.LFS_POINTER), "Git LFS pointer.*git lfs pull"),
        (lambda path: tiny.head().save(path), "it is a head"),
        (lambda path: save_file({"a": torch.ones(2)}, path), "did not write it"),
        (lambda path: save_file({}, path, {"format": "tiltlm-vector", "format_version": "3"}), "upgrade"),
        (lambda path: write_repeng_gguf(path, {"a": np.ones(2, np.float32)}, "llama"), "architecture is llama"),
        (lambda path: write_repeng_gguf(path, {"direction.-1": np.ones(2, np.float32)}), "direction.-1"),
        (lambda path: write_repeng_gguf(path, {"direction.1": np.ones((2, 2), np.float32)}), "shape"),
        (lambda path: write_repeng_gguf(path, {}), "at least one"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, write, message):
    write(path := tmp_path / "file")
    with pytest.raises(TiltError, match=message):
        Vector.load(path)


@pytest.mark.parametrize(
    ("directions", "message"),
    [
        (torch.ones(2, 32), "block number: tensor"),
        ({-1: torch.ones(32)}, "at least 0"),
        ({0: torch.ones(32), 1: torch.ones(3)}, "one width"),
        ({0: torch.tensor([1e300], dtype=torch.float64)}, "infinity"),
    ],
)
def test_bad_tensors_are_refused(directions, message):
    with pytest.raises(TiltError, match=message):
        Vector(directions)


def test_a_vector_is_tied_to_its_models_weights_on_both_runners(tmp_path):
    Vector(tiny.vector(0).directions, None, core_of(tiny.engine()).assets.identity).save(path := tmp_path / "v")
    model = tiny.model()
    model.transformer.h[0].register_forward_hook(lambda *args: None)
    for engine in (tiny.engine(dtype="bfloat16"), tiny.engine_for(model)):
        engine.generate("The", controls=[Steer(path)])
    for family in ("llama", "gemma"):
        with pytest.raises(RequestError, match="has other weights"):
            tiny.engine(family).generate("The", controls=[Steer(path)])


def test_a_registered_name_overrides_the_packaged_vector_and_paths_can_be_forbidden(tmp_path):
    engine = tiny.engine(allow_paths=False)
    tiny.vector(0).save(path := tmp_path / "v")
    engine.register("sentiment", path)
    targets = [engine.generate("The", controls=[Steer("sentiment", x)])[0].target for x in (1, -1)]
    assert targets == ["positive", "negative"]
    with pytest.raises(RequestError, match="no vector is registered"):
        engine.generate("The", controls=[Steer(str(path))])


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_llama_cpp_applies_our_gguf_vector_as_the_engine_does(family, tmp_path):
    model, prompt = tiny.model(family, num_hidden_layers=3, head_dim=8), tiny.random_prompt(9)
    gguf_files.write(model, path := tmp_path / "model.gguf")
    tiny.vector(0, [1, 2]).save(vector := tmp_path / "vector.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(vector).tensors}
    with gguf_files.spawn_worker() as pool:
        plain = pool.submit(llama_cpp_worker.logits, path, 1, prompt).result()
        pool.submit(llama_cpp_worker.steer, path, 1, np.stack([tensors[f"direction.{x}"] for x in (1, 2)])).result()
        steered = pool.submit(llama_cpp_worker.logits, path, 1, prompt).result()
    engine = tiny.engine_for(model)
    llama_cpp_logits = torch.tensor(np.stack([plain, steered])[:, -1])
    for controls, expected in zip(([], [Steer(vector, positions="all")]), llama_cpp_logits.log_softmax(1), strict=True):
        ids, values = zip(*engine.generate(prompt, controls=controls, logprobs=20)[0].logprobs[0], strict=True)
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=0.01)
    assert (llama_cpp_logits[0] - llama_cpp_logits[1]).std() > 0.3
