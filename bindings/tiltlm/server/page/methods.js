// Every control, by what it is for.
import {assets} from "./api.js";
import {against, biases, choice, list, number, schema, side, signOf, size, text} from "./fields.js";

const SENTIMENTS = ["positive", "negative"];
const named = (listed, key) => listed.map(({name}) => [name, {[key]: name}]);
const labels = () => [
  ...assets.packaged_head ? SENTIMENTS.map(label => [label, {head: undefined, label}]) : [],
  ...assets.heads.flatMap(({name, labels}) => labels.map(label => [`${name}: ${label}`, {head: name, label}])),
];

const strength = number("strength", "Strength", "strength"), step = number("step", "Step size", "step_size");
const label = choice("label", "Label", ["head", "label"], labels);
const lexicon = choice("lexicon", "Lexicon", ["lexicon"], () => [["embedded", {}], ...named(assets.lexicons, "lexicon")]);

const restart = flag => `Restart it with ${flag} NAME=PATH.`;
const slow = () => !assets.fast_path && "This model does not take the fast path, which this control needs.";
const headless = control => slow() || control.label === undefined && !labels().length &&
  `This server has no head for its model. Make one with \`tiltlm head train\`. ${restart("--head")}`;

// A head's label, as the last control had it, or else one of the same sentiment.
function labelled(kept) {
  const offered = labels().map(([, keys]) => keys);
  return offered.find(keys => keys.head === kept.head && keys.label === kept.label) ??
    offered.find(keys => keys.label === kept.sentiment) ?? offered[0];
}

const pplm = (id, name, hint, threshold) => ({
  id, name, hint, needs: "label", lacks: headless, fields: [label, ...threshold ? [lexicon] : [], step],
  fits: control => control.type === "pplm" && (control.threshold ?? undefined) === threshold && !isBag(control),
  start: kept => ({type: "pplm", ...labelled(kept), threshold}),
});

const form = (id, name, field, key, example) => ({
  id, name, fields: [field], hint: "Say in the prompt what you want too, and allow enough tokens.",
  fits: control => control.type === "constraint" && key in control,
  start: () => ({type: "constraint", [key]: example}),
});

// With no `fits`, a method is that of the controls whose type is its id. `needs` is a key that only the server can fill.
export const GOALS = {
  "Wording and topic": [
    {
      id: "niwf", name: "Specific words (NIWF)", hint: "It takes no extra time. Stronger text is less fluent.",
      fields: [choice("counts", "Counts", ["corpus"], () => [["English", {}], ...named(assets.corpora, "corpus")]), strength],
      start: () => ({type: "niwf"}),
    },
    {
      id: "ppmi", name: "A corpus's words on a topic (PPMI)", hint: "It favours words that share sentences with yours.",
      fields: [
        choice("corpus", "Corpus", ["corpus"], () => [...named(assets.corpora, "corpus"), ["the prompt itself", {corpus: "prompt"}]]),
        list("words", "Words", "context"), strength,
      ],
      start: kept => ({type: "ppmi", corpus: assets.corpora[0]?.name, context: kept.words ?? ["security"]}),
      needs: "corpus", lacks: control => !control.corpus && !assets.corpora.length &&
        `This server has no corpus. ${restart("--corpus")} Any text file about your topics will do.`,
    },
    {
      id: "bag", name: "A bag of words (PPLM)", hint: "It is slow. Each word must be one token.",
      fields: [list("words", "Words", "words"), step], lacks: slow,
      fits: control => control.type === "pplm" && isBag(control),
      start: kept => ({type: "pplm", words: kept.words ?? ["security"]}),
    },
    {
      id: "grounded", name: "The prompt's own wording (grounded)", hint: "It keeps a steered summary close to its article.",
      fields: [number("share", "Share", "share")], start: () => ({type: "grounded"}),
    },
  ],
  "Sentiment": [
    {
      id: "sentiment", name: "A sentiment (vector)", hint: "It takes no extra time, and it works in chat.",
      fields: [side, size], fits: control => control.type === "steer" && control.vector === "sentiment",
      start: kept => ({type: "steer", vector: "sentiment", strength: kept.sentiment === "negative" ? -1 : 1}),
      lacks: () => !assets.packaged_vector && !assets.vectors.some(({name}) => name === "sentiment") &&
        "This model has no sentiment vector. Choose valence, which works with any model.",
    },
    {
      id: "valence", name: "A sentiment, by its words (valence)", hint: "It takes no extra time, but it is weak in chat.",
      fields: [choice("target", "Sentiment", ["target"], () => SENTIMENTS.map(target => [target, {target}])), lexicon, strength],
      start: kept => ({type: "valence", target: kept.sentiment ?? "positive"}),
    },
    pplm("fixed", "A sentiment (PPLM-FT)", "It is slow. It keeps a change only if that helps the sentiment.", "fixed"),
    pplm("dynamic", "A sentiment (PPLM-DT)", "It is slow. It also aims at the whole text's valence.", "dynamic"),
  ],
  "Any attribute": [
    {
      id: "steer", name: "A style or a topic (vector)", hint: "It takes no extra time. A negative strength steers away.",
      fields: [choice("vector", "Vector", ["vector"], () => named(assets.vectors, "vector")), strength],
      start: () => ({type: "steer", vector: assets.vectors[0]?.name}),
      needs: "vector", lacks: control => !control.vector && !assets.vectors.length &&
        `This server has no vector of yours. Make one with \`tiltlm vector train\`. ${restart("--vector")}`,
    },
    {
      id: "lookahead", name: "A sentiment or a label (look-ahead)", hint: "It is the most accurate, and a few times slower.",
      fields: [label, strength], needs: "label", lacks: headless,
      start: kept => ({type: "lookahead", ...labelled(kept)}),
    },
    pplm("pplm", "A sentiment or a label (PPLM)", "It takes dozens of times as long as unsteered text."),
    {
      id: "guidance", name: "Away from another prompt (guidance)", hint: "It needs no training, and runs both prompts.",
      fields: [against, strength], lacks: slow, start: () => ({type: "guidance", against: ""}),
    },
  ],
  "Rules": [
    {
      id: "ban", name: "Never some phrases (ban)", hint: "They never appear as whole words, in any letter case. A final * covers every ending.",
      fields: [list("words", "Phrases", "phrases")], start: () => ({type: "ban", phrases: ["amazing"]}),
    },
    form("schema", "JSON that fits a schema", schema, "json_schema", {type: "object"}),
    form("regex", "A regular expression's match", text("regex", "Expression", "regex"), "regex", "[a-z ]+\\."),
    form("choices", "One of a few texts", list("words", "Texts", "choices"), "choices", ["yes", "no"]),
    form("grammar", "A grammar's sentence", text("grammar", "Lark or GBNF", "grammar", "area"), "grammar", 'start: "yes" | "no"'),
    {
      id: "logit_bias", name: "Single tokens (logit bias)", hint: "Each number is added to its token's logit.",
      fields: [biases, strength], start: () => ({type: "logit_bias", bias: {}}),
    },
  ],
};

export const METHODS = Object.values(GOALS).flat();
const isBag = control => (control.label ?? control.head) == null && Boolean(control.words ?? control.token_ids);

export const methodOf = control => METHODS.find(method => method.fits?.(control) ?? method.id === control.type) ??
  {id: "", name: `${control.type} (from the JSON)`, hint: "Set its fields in the request's JSON, below.", fields: []};

export const lackOf = control => assets.model && methodOf(control).lacks?.(control);

// The control, with any file that the server did not have when it was chosen.
export function stocked(control) {
  const {needs, start} = methodOf(control);
  return needs && control[needs] === undefined ? {...start(choicesIn(control)), ...control} : control;
}

// The server's defaults for the control. Some types have several sets, by another field.
export function defaultsOf(control) {
  const sets = {pplm: isBag(control) ? "bag" : "head", ppmi: control.corpus === "prompt" ? "prompt" : "corpus", niwf: control.form ?? "log"};
  return assets.defaults[`${control.type}:${sets[control.type]}`] ?? assets.defaults[control.type] ?? {};
}

// What the next method takes over from this control.
export function choicesIn(control) {
  const byVector = methodOf(control).id === "sentiment" && SENTIMENTS[+(signOf(control) < 0)];
  const sentiment = [byVector, control.target, control.label].find(name => SENTIMENTS.includes(name));
  const words = control.context ?? control.words;
  return {...sentiment && {sentiment}, ...words && {words}, ...(sentiment || "label" in control) && {head: control.head, label: control.label}};
}

// The key that is a control's strength, and its value. Rules have none.
export function strengthOf(control) {
  const key = control.type === "pplm" ? "step_size" : "strength", value = control[key] ?? defaultsOf(control)[key];
  return typeof value === "number" ? [key, value] : null;
}
