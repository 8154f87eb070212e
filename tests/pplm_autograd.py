"""PPLM one row at a time, on transformers and autograd, with frozen weights. Tests and benchmarks compare with it."""

from dataclasses import dataclass
from inspect import signature

import torch
import torch.nn.functional as F
from transformers import DynamicCache


@dataclass
class Settings:
    iterations: int
    step_size: float
    gamma: float
    gm_scale: float
    window: int
    kl_scale: float = 0.01
    window_side: str = "recent"
    decay: bool = False
    horizon: int = 1
    grad_length: int | None = None
    threshold: str | None = None
    target: str | None = None
    min_valence_change: float = 0.01
    valence_weight: float = 2.0


class OneRow:
    """`head` is (weight, bias, label's index), `bag` a list of ids, and `valence` one value a token."""

    def __init__(self, model, prompt, settings, head=None, bag=(), valence=None, first_judged=0):
        self.model, self.settings = model.requires_grad_(False), settings
        self.head, self.bag, self.valence, self.first_judged = head, list(bag), valence, first_judged
        self.cache_name = "cache" if "cache" in signature(model.base_model.forward).parameters else "past_key_values"
        self.tokens, self.output = list(prompt), []
        self.states, self.clean = self.embed([]), []
        if len(prompt) > 1:
            self.states, self.clean = self.run(self.embed(prompt[:-1]), [])
        self.steered, self.largest = self.clean, [0.0] * model.config.num_hidden_layers

    def embed(self, tokens):
        return self.model.get_input_embeddings().weight[list(tokens)]

    def run(self, inputs, past):
        """The final states, and the cache with these inputs appended: keys and values for each layer."""
        cache = DynamicCache()
        for number, (keys, values) in enumerate(past):
            cache.update(keys, values, number)
        scale = getattr(self.model.get_input_embeddings(), "embed_scale", 1)  # Gemma's embedding applies it itself
        states = self.model.base_model(
            inputs_embeds=inputs[None] * scale, **{self.cache_name: cache}
        ).last_hidden_state[0]
        return states, [(layer.keys, layer.values) for layer in cache.layers]

    def output_head(self, state):
        config = self.model.config
        logits = self.model.lm_head(state)[0] / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def logits(self):
        """The clean and the steered logits for the next token."""
        settings, newest = self.settings, self.embed(self.tokens[-1:])
        state, self.clean = self.run(newest, self.clean)
        clean = self.output_head(state)
        if self.steered and (settings.grad_length is None or len(self.output) < settings.grad_length):
            for _ in range(settings.iterations):
                self.descend(newest, clean)
        self.states = torch.cat([self.states, state])
        state, self.steered = self.run(newest, self.steered)
        return clean, self.output_head(state)

    def append(self, token):
        self.tokens.append(token)
        self.output.append(token)

    def descend(self, newest, clean):
        past = [tuple(part.detach().requires_grad_() for part in layer) for layer in self.steered]
        grads = torch.autograd.grad(self.loss(newest, past, clean), [part for layer in past for part in layer])
        mask, self.steered = self.mask(len(self.tokens) - 1).to(clean)[:, None], []
        for number, layer in enumerate(past):
            masked = [grad * mask for grad in grads[2 * number : 2 * number + 2]]
            norm = torch.stack(masked).norm() + 1e-15
            if not self.head:
                norm = self.largest[number] = max(norm, self.largest[number])
            scale = self.settings.step_size / norm**self.settings.gamma
            self.steered.append(tuple(part.detach() - scale * grad for part, grad in zip(layer, masked, strict=True)))

    def mask(self, positions):
        window = self.settings.window
        if window == 0 or window >= positions:
            return torch.ones(positions)
        weights = torch.linspace(1 / window, 1, window) if self.settings.decay else torch.ones(window)
        rest = torch.zeros(positions - window)
        return torch.cat([weights, rest] if self.settings.window_side == "oldest" else [rest, weights])

    def loss(self, newest, past, clean):
        settings, (state, _) = self.settings, self.run(newest, past)
        logits = self.output_head(state)
        q = logits.softmax(0)
        loss = settings.kl_scale * (q * (logits.log_softmax(0) - clean.log_softmax(0))).sum()
        if self.bag:
            loss = loss - q[self.bag].sum().log()
        if self.head:
            weight, bias, label = self.head
            soft = q[None] @ self.model.get_input_embeddings().weight
            ahead, _ = self.run(soft.expand(settings.horizon, -1), self.clean)
            mean = torch.cat([self.states, state.detach(), ahead])[self.first_judged :].mean(0)
            loss = loss - F.linear(mean, weight.to(mean), bias.to(mean)).log_softmax(0)[label]
        if settings.threshold == "dynamic" and self.output:
            best, ids = logits.topk(10)
            means = (self.valence[self.output].sum() + self.valence[ids]) / (len(self.output) + 1)
            goal = 0.6 if settings.target == "positive" else 0.4
            loss = loss + settings.valence_weight * (best.softmax(0) * (means - goal).abs()).sum()
        return loss

    def fused(self, clean, steered, temperature=1.0):
        return self.settings.gm_scale * steered / temperature + (1 - self.settings.gm_scale) * clean

    def keep(self, unsteered, steered):
        if not self.settings.threshold:
            return steered
        change = (self.valence[steered] - self.valence[unsteered]) * (1 if self.settings.target == "positive" else -1)
        return steered if change > self.settings.min_valence_change else unsteered

    def generate(self, tokens, top_k=10):
        def draw(scores):
            best, ids = scores.topk(top_k)
            return int(ids[best.softmax(0).multinomial(1)])

        for _ in range(tokens):
            clean, steered = self.logits()
            self.append(self.keep(draw(clean), draw(self.fused(clean, steered))))
        return self.output
