"""Compiles a constraint with llguidance. Run as a script, it shows whether a long one would overflow the stack."""

import re
import sys
import threading
from typing import Any

# Where any white space may stand, a small model often writes nothing else.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
STACK_BYTES = 1 << 20  # less than the engine's threads have


def compile_matcher(tokenizer: Any, field: str, source: str) -> Any:
    """Returns llguidance's matcher, or the error message if the source does not compile."""
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    try:
        if field == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, ONE_LINE)
        else:
            grammar = grammar_from("regex" if field == "regex" else "grammar", source)
    except ValueError as error:
        return str(error)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # an unsatisfiable grammar fails here
    return matcher.get_error() or matcher


if __name__ == "__main__":
    from llguidance import LLTokenizer

    threading.stack_size(STACK_BYTES)
    # A token id that the byte tokenizer lacks would end the trial early.
    source = re.sub(r"<\[\d+\]>", "<[0]>", sys.stdin.buffer.read().decode())
    threading.Thread(target=compile_matcher, args=(LLTokenizer("byte"), sys.argv[1], source)).start()
