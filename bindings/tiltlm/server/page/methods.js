// Every control, by what it is for.
import {against, biases, choice, list, number, schema, side, size, text} from "./fields.js";

const SENTIMENTS = ["positive", "negative"];
const STRENGTHS = {niwf: 1, ppmi: 1, logit_bias: 1, valence: 11.5, steer: 1, guidance: 0.5, lookahead: 5};
const named = (assets, key) => assets.map(({name}) => [name, {[key]: name}]);
const labels = assets => [
  ...assets.packaged_head ? SENTIMENTS.map(label => [label, {label}]) : [],
  ...assets.heads.flatMap(({name, labels}) => labels.map(label => [`${name}: ${label}`, {head: name, label}])),
];

const strength = type => number("strength", "Strength", "strength", STRENGTHS[type]);
const step = usual => number("step", "Step size", "step_size", usual);
const label = choice("label", "Label", ["head", "label"], labels);
const lexicon = choice("lexicon", "Lexicon", ["lexicon"], assets => [["embedded", {}], ...named(assets.lexicons, "lexicon")]);

const restart = flag => `Restart it with ${flag} NAME=PATH.`;
const slow = assets => !assets.fast_path && "This model does not take the fast path, which this control needs.";
const headless = (assets, control) => slow(assets) || control.label === undefined &&
  `This server has no head for its model. Make one with \`tiltlm head train\`. ${restart("--head")}`;

// A head's label, as the last control had it, or else one of the same sentiment.
function labelled(assets, kept) {
  const offered = labels(assets).map(([, keys]) => keys);
  return offered.find(keys => keys.head === kept.head && keys.label === kept.label) ??
    offered.find(keys => keys.label === kept.sentiment) ?? offered[0];
}

const pplm = (id, name, hint, threshold) => ({
  id, name, hint, lacks: headless, fields: [label, ...threshold ? [lexicon] : [], step(0.04)],
  fits: control => control.type === "pplm" && (control.threshold ?? undefined) === threshold && !isBag(control),
  start: (assets, kept) => ({type: "pplm", ...labelled(assets, kept), threshold}),
});

const form = (id, name, field, key, example) => ({
  id, name, fields: [field], hint: "Say in the prompt what you want too, and allow enough tokens.",
  fits: control => control.type === "constraint" && key in control,
  start: () => ({type: "constraint", [key]: example}),
});

// With no `fits`, a method is that of the controls whose type is its id.
export const GOALS = {
  "Wording and topic": [
    {
      id: "niwf", name: "Specific words (NIWF)", hint: "It takes no extra time. A strength of 0.5 reads as ordinary prose.",
      fields: [choice("counts", "Counts", ["corpus"], assets => [["English", {}], ...named(assets.corpora, "corpus")]), strength("niwf")],
      start: () => ({type: "niwf"}),
    },
    {
      id: "ppmi", name: "A corpus's words on a topic (PPMI)", hint: "It favours words that share sentences with yours.",
      fields: [
        choice("corpus", "Corpus", ["corpus"], assets => [...named(assets.corpora, "corpus"), ["the prompt itself", {corpus: "prompt"}]]),
        list("words", "Words", "context"), strength("ppmi"),
      ],
      start: (assets, kept) => ({type: "ppmi", corpus: assets.corpora[0]?.name, context: kept.words ?? ["security"]}),
      lacks: (_, control) => !control.corpus &&
        `This server has no corpus. ${restart("--corpus")} Any text file about your topics will do.`,
    },
    {
      id: "bag", name: "A bag of words (PPLM)", hint: "It is slow, and its effect is mild. Each word must be one token.",
      fields: [list("words", "Words", "words"), step(0.03)], lacks: slow,
      fits: control => control.type === "pplm" && isBag(control),
      start: (_, kept) => ({type: "pplm", words: kept.words ?? ["security"]}),
    },
    {
      id: "grounded", name: "The prompt's own wording (grounded)", hint: "It keeps a steered summary close to its article.",
      fields: [number("share", "Share", "share", 0.2)], start: () => ({type: "grounded"}),
    },
  ],
  "Sentiment": [
    {
      id: "sentiment", name: "A sentiment (vector)", hint: "It takes no extra time, and it works in chat.",
      fields: [side, size], fits: control => control.type === "steer" && control.vector === "sentiment",
      start: (_, kept) => ({type: "steer", vector: "sentiment", strength: kept.sentiment === "negative" ? -1 : 1}),
      lacks: assets => !assets.packaged_vector && !assets.vectors.some(({name}) => name === "sentiment") &&
        "This model has no sentiment vector. Choose valence, which works with any model.",
    },
    {
      id: "valence", name: "A sentiment, by its words (valence)", hint: "It takes no extra time, but it is weak in chat.",
      fields: [choice("target", "Sentiment", ["target"], () => SENTIMENTS.map(target => [target, {target}])), lexicon, strength("valence")],
      start: (_, kept) => ({type: "valence", target: kept.sentiment ?? "positive"}),
    },
    pplm("fixed", "A sentiment (PPLM-FT)", "It is slow. It keeps a change only if that helps the sentiment.", "fixed"),
    pplm("dynamic", "A sentiment (PPLM-DT)", "It is slow. It also aims at the whole text's valence.", "dynamic"),
  ],
  "Any attribute": [
    {
      id: "steer", name: "A style or a topic (vector)", hint: "It takes no extra time. A negative strength steers away.",
      fields: [choice("vector", "Vector", ["vector"], assets => named(assets.vectors, "vector")), strength("steer")],
      start: assets => ({type: "steer", vector: assets.vectors[0]?.name}),
      lacks: (_, control) => !control.vector &&
        `This server has no vector of yours. Make one with \`tiltlm vector train\`. ${restart("--vector")}`,
    },
    {
      id: "lookahead", name: "A sentiment or a label (look-ahead)", hint: "It is the most accurate, and a few times slower.",
      fields: [label, strength("lookahead")], lacks: headless,
      start: (assets, kept) => ({type: "lookahead", ...labelled(assets, kept)}),
    },
    pplm("pplm", "A sentiment or a label (PPLM)", "It takes dozens of times as long as unsteered text."),
    {
      id: "guidance", name: "Away from another prompt (guidance)", hint: "It needs no training, and runs both prompts.",
      fields: [against, strength("guidance")], lacks: slow, start: () => ({type: "guidance", against: ""}),
    },
  ],
  "Rules": [
    {
      id: "ban", name: "Never some phrases (ban)", hint: "They never appear as whole words, in any letter case.",
      fields: [list("words", "Phrases", "phrases")], start: () => ({type: "ban", phrases: ["amazing"]}),
    },
    form("schema", "JSON that fits a schema", schema, "json_schema", {type: "object"}),
    form("regex", "A regular expression's match", text("regex", "Expression", "regex"), "regex", "[a-z ]+\\."),
    form("choices", "One of a few texts", list("words", "Texts", "choices"), "choices", ["yes", "no"]),
    form("grammar", "A grammar's sentence", text("grammar", "Lark or GBNF", "grammar", "area"), "grammar", 'start: "yes" | "no"'),
    {
      id: "logit_bias", name: "Single tokens (logit bias)", hint: "Each number is added to its token's logit.",
      fields: [biases, strength("logit_bias")], start: () => ({type: "logit_bias", bias: {}}),
    },
  ],
};

export const METHODS = Object.values(GOALS).flat();
const isBag = control => control.label == null && Boolean(control.words ?? control.token_ids);

export const methodOf = control => METHODS.find(method => method.fits?.(control) ?? method.id === control.type) ??
  {id: "", name: `${control.type} (from the JSON)`, hint: "Set its fields in the request's JSON, below.", fields: []};

export const lackOf = (assets, control) => assets && methodOf(control).lacks?.(assets, control);

// What the next method takes over from this control.
export function choicesIn(control) {
  const byVector = methodOf(control).id === "sentiment" && SENTIMENTS[+(control.strength < 0)];
  const sentiment = [byVector, control.target, control.label].find(name => SENTIMENTS.includes(name));
  const words = control.context ?? control.words;
  return {...sentiment && {sentiment}, ...words && {words}, ...(sentiment || "label" in control) && {head: control.head, label: control.label}};
}

// The key that is a control's strength, and its value. Rules have none.
export function strengthOf(control) {
  if (control.type === "pplm") return ["step_size", control.step_size ?? (isBag(control) ? 0.03 : 0.04)];
  const value = control.strength ?? STRENGTHS[control.type];
  return typeof value === "number" ? ["strength", value] : null;
}
