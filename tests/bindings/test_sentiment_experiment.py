"""The sentiment experiment in benchmarks/, at toy size."""

import pytest

import sentiment_experiment
import tiny
from tiltlm import evaluate


@pytest.mark.slow
def test_it_resumes_and_agrees_with_eval(model_folder, classifier_folder, tmp_path, monkeypatch, capsys):
    tiny.head().save(tmp_path / "head")
    tiny.vector().save(tmp_path / "vector")
    (tmp_path / "prompts").write_text("The lake\nA key\n")
    (tmp_path / "words").write_text("lake 1\nkey 0.2\n")
    models = f"--model {model_folder} --perplexity-model {model_folder} --paper-model {model_folder}"
    judges = f"--judge {classifier_folder} --second-judge none --tokens 5 --pplm-samples 1 --sweep 2 --dtype float32"
    arguments = f"prompts out --head head --vector vector --lexicon words {models} {judges} --samples".split()
    monkeypatch.chdir(tmp_path)
    runs, generate = [], sentiment_experiment.generate
    monkeypatch.setattr(sentiment_experiment, "generate", lambda *args: runs.append(1) or generate(*args))

    sentiment_experiment.main([*arguments, "1"])
    assert len(runs) == 2 * (7 + 2)
    capsys.readouterr()
    sentiment_experiment.main([*arguments, "2", "--plot", "plot.png"])
    assert len(runs) == 2 * (7 + 2 + 4) and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| lookahead |")).split("|")
    [report] = evaluate("out/lookahead-x1.jsonl", classifier=classifier_folder, perplexity_model=model_folder)["sets"]
    assert (int(row[2]), row[3].split()[0]) == (8, f"{report['accuracy']['value']:.1%}")
    assert float(row[5].split()[0]) == pytest.approx(report["perplexity"]["value"], rel=1e-3)
