"""The sentiment methods beside the same engine unsteered, at top-10 and 50 tokens."""

import pytest

from prompts import TUNING_PROMPTS
from tiltlm import Engine, Lookahead, Request, Steer, Valence

CONTROLS = {"valence": Valence, "lookahead": lambda label: Lookahead(label=label)}
CONTROLS["steer"] = lambda label: Steer("sentiment", 1 if label == "positive" else -1)
SETTINGS = {"top_k": 10, "add_bos": True, "max_tokens": 50, "min_tokens": 50}


@pytest.fixture(scope="module", params=["gpt2", "gpt2-medium"])
def engine(request):
    with Engine(f"openai-community/{request.param}", prefix_cache=False, speculate=False) as engine:
        yield engine


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("method", CONTROLS)
def test_time_against_unsteered(time_against, engine, method, rows):
    controls = [CONTROLS[method](label) for label in ("positive", "negative")]
    prompts = list(enumerate(TUNING_PROMPTS[:rows]))
    steered = [Request(prompt, controls=[controls[row % 2]], seed=row, **SETTINGS) for row, prompt in prompts]
    plain = [Request(prompt, seed=row, **SETTINGS) for row, prompt in prompts]
    for control in controls:
        engine.generate(TUNING_PROMPTS[:rows], controls=[control], max_tokens=1)
    rounds = 9 if method != "lookahead" else 3 if rows == 1 else 1  # a small difference needs more
    time_against(lambda: engine.generate(steered), lambda: engine.generate(plain), rounds=rounds, warm_up=False)
