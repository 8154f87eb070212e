"""What `Steer` should do, as forward hooks on a transformers model."""

import contextlib


@contextlib.contextmanager
def hooked(blocks, controls, prompt_length):
    """For passes whose tokens start at position 0. With no `prompt_length`, every position is steered."""

    def hook(number, output):
        states = output[0] if isinstance(output, tuple) else output
        changed = states.clone()
        for own in controls:
            directions = own.vector.directions
            if number in (own.layers or directions):
                direction = directions.get(number, next(iter(directions.values()))).to(states)
                first = prompt_length - 1 if own.positions == "output" and prompt_length else 0
                if own.mode == "ablate":
                    direction = -(states[:, first:] @ direction)[..., None] * direction / direction.square().sum()
                changed[:, first:] += own.strength * direction
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    with contextlib.ExitStack() as hooks:
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(lambda _, __, output, own=number: hook(own, output)))
        yield


def blocks(model):
    names = {"gpt2": "transformer.h", "gpt_neox": "gpt_neox.layers", "t5": "decoder.block"}
    names |= {"bart": "model.decoder.layers", "opt": "model.decoder.layers"}
    return model.get_submodule(names.get(model.config.model_type, "model.layers"))
