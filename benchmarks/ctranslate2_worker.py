"""CTranslate2 in int8. It has a process of its own, since its threads would slow torch's in a shared one."""

generators = []


def load(model, folder, device, threads):
    import ctranslate2

    ctranslate2.converters.TransformersConverter(model).convert(folder, quantization="int8", force=True)
    generators.append(ctranslate2.Generator(folder, device, intra_threads=threads))


def generate(prompts, tokens):
    options = {"min_length": tokens, "max_length": tokens, "include_prompt_in_result": False}
    results = generators[0].generate_batch(prompts, sampling_topk=50, **options)
    assert [len(result.sequences_ids[0]) for result in results] == [tokens] * len(prompts)
