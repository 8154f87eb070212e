"""Compiles a constraint. A long one is first tried with this file as a program, since it may overflow the stack."""

import sys
import threading
from typing import Any

# Where any white space may stand, a small model often writes nothing else.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
STACK_BYTES = 1 << 20  # less than the engine's threads have


def compiled(tokens: Any, field: str, source: str) -> Any:
    """llguidance's matcher, or the reason why there is none."""
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    try:
        if field == "json_schema":
            rule = LLMatcher.grammar_from_json_schema(source, ONE_LINE)
        else:
            rule = grammar_from("regex" if field == "regex" else "grammar", source)
    except ValueError as error:
        return str(error)
    matcher = LLMatcher(tokens, rule, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # a rule that nothing can meet shows here
    return matcher.get_error() or matcher


if __name__ == "__main__":
    from llguidance import LLTokenizer

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compiled, args=(LLTokenizer("byte"), sys.argv[1], sys.stdin.buffer.read().decode())).start()
