"""A reference implementation of `Steer`, as forward hooks on a transformers model."""

import contextlib
import functools


@contextlib.contextmanager
def steering_hooks(layers, controls, prompt_length):
    """Steers forward passes that start at position 0. With no `prompt_length`, every position is steered."""

    def hook(index, _module, _inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        steered = hidden.clone()
        for control in controls:
            directions, opposite = control.vector.directions, control.vector.opposite.directions
            if control.mode == "ablate":
                directions = {layer: x - opposite[layer] for layer, x in directions.items()}
            elif control.strength < 0:
                directions = {layer: -x for layer, x in opposite.items()}
            if index in (control.layers or directions):
                direction = directions.get(index, next(iter(directions.values()))).to(hidden)
                start = prompt_length - 1 if control.positions == "output" and prompt_length else 0
                if control.mode == "ablate":
                    direction = -(hidden[:, start:] @ direction)[..., None] * direction / direction.square().sum()
                steered[:, start:] += control.strength * direction
        return (steered, *output[1:]) if isinstance(output, tuple) else steered

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(functools.partial(hook, index)))
        yield


def decoder_layers(model):
    names = {"gpt2": "transformer.h", "gpt_neox": "gpt_neox.layers", "t5": "decoder.block"}
    names |= {"bart": "model.decoder.layers", "opt": "model.decoder.layers"}
    return model.get_submodule(names.get(model.config.model_type, "model.layers"))
