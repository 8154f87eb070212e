"""The `tiltlm corpus` commands: `build` counts a corpus into an index, and `top` lists a context's PPMI tokens."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tiltlm
from tiltlm.cli.flags import DEFAULT_MODEL, AsJson, Model, Revision
from tiltlm.cli.terminal import errors, printable, show_stages
from tiltlm_engine.base.files import check_output

app = typer.Typer(help="Count a corpus, and look into it.", rich_markup_mode=None)


@app.command()
def build(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="Text, tables or folders; .gz and .xz too.")],
    output: Annotated[Path, Option("--output", "-o", help="The index to write.")],
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    field: Annotated[str, Option("--field", "--column", help="A table's column or key of texts.")] = "text",
) -> None:
    """Count a corpus once, with a model's tokenizer."""
    from tiltlm_engine.assets.corpus.index import FORMAT
    from tiltlm_engine.assets.corpus.loader import corpus_files, count_files
    from tiltlm_engine.base.asset_file import read_format
    from tiltlm_engine.models.loader.pretrained import load_tokenizer
    from tiltlm_engine.text.vocabulary import Vocabulary

    size = sum(file.stat().st_size for file in corpus_files(paths)[0])
    check_output(output, "an index", lambda old: read_format(old) == FORMAT)
    vocabulary = Vocabulary(load_tokenizer(model, revision))
    with show_stages() as stages:
        corpus = count_files(paths, vocabulary, field, stages.counter("counting", size))
    corpus.save(output)
    errors.print(printable(f"{corpus.sentences:,} sentences and {corpus.token_counts.sum():,} tokens are in {output}"))


@app.command()
def top(
    source: Annotated[Path, Argument(metavar="CORPUS", help="An index, or text to count.")],
    words: Annotated[list[str] | None, Argument(metavar="CONTEXT...", help="Words and phrases.")] = None,
    context: Annotated[list[str] | None, Option(help="The same, as `generate` takes it.")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="Default: the one that the index records.")] = None,
    revision: Revision = None,
    count: Annotated[int, Option("-n", "--count", min=1, help="Tokens to list.")] = 20,
    variants: Annotated[bool, Option(help="Also match related forms of the words.")] = True,
    min_count: Annotated[int, Option(help="Sentences that a token must share with the context.")] = 3,
    include_context: Annotated[bool, Option("--include-context", help="List the context's own words too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the tokens that PPMI favours most for a context, and the forms of it that were matched."""
    from tiltlm_engine.assets.corpus.context import match_context
    from tiltlm_engine.assets.corpus.loader import is_index
    from tiltlm_engine.assets.registry import Assets
    from tiltlm_engine.controls.ppmi import PPMI, ppmi_scores, ppmi_warnings
    from tiltlm_engine.models.loader.pretrained import load_tokenizer
    from tiltlm_engine.text.vocabulary import Vocabulary

    phrases = (words or []) + (context or [])
    control = PPMI(source, phrases, variants=variants, min_count=min_count, include_context=include_context)
    index = tiltlm.Corpus.load(source) if is_index(source) else None
    vocabulary = Vocabulary(load_tokenizer(model or (index and index.tokenizer_name) or DEFAULT_MODEL, revision))
    corpus = Assets(vocabulary).corpus(index or source)
    match = match_context(corpus, phrases, variants)
    scores = ppmi_scores(control, corpus, match, vocabulary)
    cooccurrences = corpus.sentence_counts(match.sentences)
    top_tokens = [
        {"id": token, "text": vocabulary.texts[token], "ppmi": scores[token], "sentences": int(cooccurrences[token])}
        for token in (-scores).argsort(kind="stable")[:count].tolist()
        if scores[token] > 0
    ]
    for caution in ppmi_warnings(control, match, bool(top_tokens)):
        logging.getLogger("tiltlm").warning("%s", caution)
    if as_json:
        counts = {"sentences": corpus.sentences, "context_sentences": len(match.sentences)}
        print(json.dumps({**counts, "forms": match.forms, "tokens": top_tokens}))
        return
    forms = ", ".join(f"{form} ({sentences:,})" for form, sentences in match.forms.items())
    print(printable(f"{len(match.sentences):,} of {corpus.sentences:,} sentences hold: {forms}\n"))
    print(" PPMI  sentences      id  token")
    for entry in top_tokens:
        print("{ppmi:5.2f}  {sentences:9,}  {id:6}  {text!r}".format(**entry))
