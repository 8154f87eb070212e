"""Training a head from Python."""

from collections.abc import Iterable, Sequence

from tiltlm.engine import Engine, core_of
from tiltlm.training.head_fit import Progress, tokenise, train
from tiltlm.training.labelled import checked_labels
from tiltlm_engine.assets.heads.head import Head
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Flag, Items, Number, Text, check
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families import FAST_MODELS


def train_head(
    engine: Engine,
    texts: Iterable[str],
    labels: Iterable[str | int],
    *,
    held_out: float | Sequence[bool] = 0.1,
    progress: Progress | None = None,
) -> Head:
    """Fit a head for the engine's model. Its `training["accuracy"]` is measured on examples that the fit never saw.

    `held_out` is their share, or a flag for each example. `progress` is told the tokens run, and of how many.
    """
    model, identity = trainable(engine)
    texts, labels = [check("texts", text, Text) for text in texts], list(labels)
    strings = {label for label in labels if isinstance(label, str)}  # which the caller means as they are
    names = checked_labels([(f"the text at index {at}", label) for at, label in enumerate(labels)], strings)
    if isinstance(held_out, Sequence):
        held_out = list(check("held_out", held_out, Items[Flag]))
    else:
        held_out = check("held_out", held_out, Number, ge=0, le=0.9)
    if len(texts) != len(names) or (isinstance(held_out, list) and len(held_out) != len(texts)):
        raise TiltError(f"{len(texts):,} texts need as many labels, and as many flags if held_out is a list")
    ids = tokenise(texts, core_of(engine).vocabulary, core_of(engine).positions)
    return train(model, identity, ids, names, held_out, progress or (lambda done, total: None))


def trainable(engine: Engine) -> tuple[CausalLM, ModelIdentity]:
    core = core_of(engine)
    if not (core.runner.model and core.assets.model):
        raise TiltError(f"this model cannot take a head; those that can are {FAST_MODELS}")
    return core.runner.model, core.assets.model
