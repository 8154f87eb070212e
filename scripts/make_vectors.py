"""Fits the packaged sentiment vectors again, as the trait is fitted to any other model."""

from make_heads import MODELS

from tiltlm import Engine
from tiltlm.training.traits import fit_trait
from tiltlm_engine.assets.registry import packaged_folder

if __name__ == "__main__":
    for model in MODELS:
        with Engine(model, dtype="float32", weights="int8") as engine:  # faster, and the vector suits any weights
            vector = fit_trait(engine, "sentiment")
        vector.save(packaged_folder("vector") / f"{model.partition('/')[2].lower()}.safetensors")
