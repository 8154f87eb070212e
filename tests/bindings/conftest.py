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


@pytest.fixture
def run(model_folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("tiltlm"), "handlers", [])
    Path("notes.txt").write_text(tiny.TEXT)

    def command(*arguments, status=0, stream=None):
        modelless = arguments[0] == "eval" or arguments[1:2] in [("show",), ("convert",)]
        modelless |= "--url" in arguments
        usual = {} if arguments[0] == "corpus" or modelless else {"--dtype": "float32", "--device": "cpu"}
        exact = [word for flag in usual.items() if flag[0] not in arguments for word in flag]
        model = [] if "--model" in arguments or modelless else ["--model", model_folder]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, [*arguments, *model, *exact])])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return {"out": out, "err": err}[stream or ("err" if status else "out")]

    return command
