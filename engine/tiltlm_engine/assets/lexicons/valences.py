"""A lexicon seen through a vocabulary: a valence for each token."""

import logging

import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.lexicon import Lexicon, embedded_lexicon
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width

NEUTRAL = 0.5
DIRECTIONS = {"positive": 1.0, "negative": -1.0}


def token_valences(vocabulary: Vocabulary, lexicon: Lexicon) -> Tensor:
    """As wide as the engine's logits."""
    texts = vocabulary.texts
    words = (text.strip().casefold() if lexicon.ignore_case else text.strip() for text in texts)
    found = {
        token: lexicon.valences[word]
        for token, word in enumerate(words)
        if word in lexicon.valences and (lexicon.pieces or texts[token][:1].isspace())
    }
    if not found and lexicon is embedded_lexicon():  # nobody chose it, and a trace works without valences
        logging.getLogger("tiltlm").warning("no word of the embedded English lexicon is a token of this model")
    elif not found:
        raise RequestError("lexicon", "no word of the lexicon is a token of this model, so it would steer nothing")
    valences = torch.full((logit_width(vocabulary.size),), NEUTRAL, dtype=torch.float32)
    valences[list(found)] = valences.new_tensor(list(found.values()))
    return valences
