"""The prompts of Gero et al., "Lightweight Decoding Strategies for Increasing Specificity", each with its context."""

TOPICS = {
    "Cryptography is": "cryptography",
    "Human-computer interaction is": "human-computer interaction",
    "Support vector machines are": "support vector machines",
    "Databases are": "databases",
    "Data structures are": "data structures",
}
SPECIFICITY_PROMPTS = [
    (f"{opening} {ending}", context)
    for opening, context in TOPICS.items()
    for ending in ("used by", "used in", "studied by", "studied in")
]
