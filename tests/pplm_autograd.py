"""A reference PPLM for tests and benchmarks: one sequence at a time, on transformers and autograd."""

from dataclasses import dataclass
from inspect import signature

import torch
import torch.nn.functional as F
from transformers import DynamicCache


@dataclass
class PPLMSettings:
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


class ReferencePPLM:
    """`head` is (weight, bias, label's index), `bag` a list of ids, and `valence` one value a token."""

    def __init__(self, model, prompt, settings, head=None, bag=(), valence=None, pooling_start=0):
        self.model, self.settings = model.requires_grad_(False), settings
        self.head, self.bag, self.valence, self.pooling_start = head, list(bag), valence, pooling_start
        self.cache_name = "cache" if "cache" in signature(model.base_model.forward).parameters else "past_key_values"
        self.token_ids, self.output_ids = list(prompt), []
        self.hidden_states, self.unperturbed_cache = self.embed([]), []
        if len(prompt) > 1:
            self.hidden_states, self.unperturbed_cache = self.forward(self.embed(prompt[:-1]), [])
        self.perturbed_cache, self.max_grad_norms = self.unperturbed_cache, [0.0] * model.config.num_hidden_layers

    def embed(self, tokens):
        return self.model.get_input_embeddings().weight[list(tokens)]

    def forward(self, embeddings, past):
        """Returns the final hidden states, and each layer's keys and values with these embeddings' appended."""
        cache = DynamicCache()
        for index, (keys, values) in enumerate(past):
            cache.update(keys, values, index)
        scale = getattr(self.model.get_input_embeddings(), "embed_scale", 1)  # Gemma's embedding applies it itself
        output = self.model.base_model(inputs_embeds=embeddings[None] * scale, **{self.cache_name: cache})
        return output.last_hidden_state[0], [(layer.keys, layer.values) for layer in cache.layers]

    def lm_head(self, hidden):
        config = self.model.config
        logits = self.model.lm_head(hidden)[0] / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def next_logits(self):
        """Perturbs the cache, and returns the unperturbed and the steered logits for the next token."""
        settings, last_embedding = self.settings, self.embed(self.token_ids[-1:])
        hidden, self.unperturbed_cache = self.forward(last_embedding, self.unperturbed_cache)
        unperturbed = self.lm_head(hidden)
        if self.perturbed_cache and (settings.grad_length is None or len(self.output_ids) < settings.grad_length):
            for _ in range(settings.iterations):
                self.gradient_step(last_embedding, unperturbed)
        self.hidden_states = torch.cat([self.hidden_states, hidden])
        hidden, self.perturbed_cache = self.forward(last_embedding, self.perturbed_cache)
        return unperturbed, self.lm_head(hidden)

    def append(self, token):
        self.token_ids.append(token)
        self.output_ids.append(token)

    def gradient_step(self, last_embedding, unperturbed):
        """Moves the perturbed cache down the loss's gradient, masked to the window and normalised by layer."""
        past = [tuple(part.detach().requires_grad_() for part in layer) for layer in self.perturbed_cache]
        loss = self.loss(last_embedding, past, unperturbed)
        grads = torch.autograd.grad(loss, [part for layer in past for part in layer])
        mask, self.perturbed_cache = self.window_mask(len(self.token_ids) - 1).to(unperturbed)[:, None], []
        for index, layer in enumerate(past):
            masked = [grad * mask for grad in grads[2 * index : 2 * index + 2]]
            norm = torch.stack(masked).norm() + 1e-15
            if not self.head:
                norm = self.max_grad_norms[index] = max(norm, self.max_grad_norms[index])
            scale = self.settings.step_size / norm**self.settings.gamma
            stepped = tuple(part.detach() - scale * grad for part, grad in zip(layer, masked, strict=True))
            self.perturbed_cache.append(stepped)

    def window_mask(self, num_positions):
        window = self.settings.window
        if window == 0 or window >= num_positions:
            return torch.ones(num_positions)
        weights = torch.linspace(1 / window, 1, window) if self.settings.decay else torch.ones(window)
        rest = torch.zeros(num_positions - window)
        return torch.cat([weights, rest] if self.settings.window_side == "oldest" else [rest, weights])

    def loss(self, last_embedding, past, unperturbed):
        """Returns the sum of the KL, bag-of-words, classifier head and valence losses."""
        settings = self.settings
        hidden, _ = self.forward(last_embedding, past)
        logits = self.lm_head(hidden)
        probs = logits.softmax(0)
        loss = settings.kl_scale * (probs * (logits.log_softmax(0) - unperturbed.log_softmax(0))).sum()
        if self.bag:
            loss = loss - probs[self.bag].sum().log()
        if self.head:
            weight, bias, label = self.head
            soft_embedding = probs[None] @ self.model.get_input_embeddings().weight
            horizon_states, _ = self.forward(soft_embedding.expand(settings.horizon, -1), self.unperturbed_cache)
            mean = torch.cat([self.hidden_states, hidden.detach(), horizon_states])[self.pooling_start :].mean(0)
            loss = loss - F.linear(mean, weight.to(mean), bias.to(mean)).log_softmax(0)[label]
        if settings.threshold == "dynamic" and self.output_ids:
            top_logits, ids = logits.topk(10)
            means = (self.valence[self.output_ids].sum() + self.valence[ids]) / (len(self.output_ids) + 1)
            goal = 0.6 if settings.target == "positive" else 0.4
            loss = loss + settings.valence_weight * (top_logits.softmax(0) * (means - goal).abs()).sum()
        return loss

    def fuse_logits(self, unperturbed, steered, temperature=1.0):
        return self.settings.gm_scale * steered / temperature + (1 - self.settings.gm_scale) * unperturbed

    def choose_token(self, unsteered, steered):
        """Returns the steered token, or the unsteered one if the valence gain does not pass the threshold."""
        if not self.settings.threshold:
            return steered
        change = (self.valence[steered] - self.valence[unsteered]) * (1 if self.settings.target == "positive" else -1)
        return steered if change > self.settings.min_valence_change else unsteered

    def generate(self, num_tokens, top_k=10):
        def sample(scores):
            top_logits, ids = scores.topk(top_k)
            return int(ids[top_logits.softmax(0).multinomial(1)])

        for _ in range(num_tokens):
            unperturbed, steered = self.next_logits()
            self.append(self.choose_token(sample(unperturbed), sample(self.fuse_logits(unperturbed, steered))))
        return self.output_ids
