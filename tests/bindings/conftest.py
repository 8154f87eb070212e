"""Fixtures for the API, CLI and server tests: tiny model folders and a CLI runner."""

import logging
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from tiltlm.cli import main


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "label2id": {"NEGATIVE": 0, "POSITIVE": 1}}
    config = transformers.BertConfig(
        vocab_size=420, intermediate_size=16, initializer_range=1.0, **tiny.SIZES, **labels
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<end>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory, classifier_folder):
    folder = tmp_path_factory.mktemp("encoder")
    transformers.AutoModel.from_pretrained(classifier_folder).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(classifier_folder).save_pretrained(folder)
    return folder


@pytest.fixture
def run(model_folder, capsys, tmp_path, monkeypatch):
    """Returns a function that runs a CLI command on the tiny model, checks its status and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("tiltlm"), "handlers", [])
    Path("notes.txt").write_text(tiny.TEXT)

    def command(*arguments, status=0, stream=None):
        needs_no_model = arguments[0] == "eval" or arguments[1:2] in [("show",), ("convert",)]
        needs_no_model |= "--url" in arguments
        default_flags = {} if arguments[0] == "corpus" or needs_no_model else {"--dtype": "float32", "--device": "cpu"}
        missing_flags = [word for flag in default_flags.items() if flag[0] not in arguments for word in flag]
        model = [] if "--model" in arguments or needs_no_model else ["--model", model_folder]
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main([*map(str, [*arguments, *model, *missing_flags])])
        out, err = capsys.readouterr()
        assert exited.value.code == status, err
        return {"out": out, "err": err}[stream or ("err" if status else "out")]

    return command
