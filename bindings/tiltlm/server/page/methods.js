// The steering methods that the page offers, grouped by goal: each one's fields, hint and initial control.
import {assets} from "./api.js";
import {againstField, biasField, conditionField, listField, numberField, schemaField, selectField, sentimentMagnitude, sentimentSign, signOf, textField} from "./fields.js";

const SENTIMENTS = ["positive", "negative"];
const assetOptions = (items, key) => items.map(({name}) => [name, {[key]: name}]);
const labelOptions = () => [
  ...assets.packaged_head ? SENTIMENTS.map(label => [label, {head: undefined, label}]) : [],
  ...assets.heads.flatMap(({name, labels}) => labels.map(label => [`${name}: ${label}`, {head: name, label}])),
];

const strength = numberField("strength", "Strength", "strength"), step = numberField("step", "Step size", "step_size");
const label = selectField("label", "Label", ["head", "label"], labelOptions);
const lexicon = selectField("lexicon", "Lexicon", ["lexicon"], () => [["embedded", {}], ...assetOptions(assets.lexicons, "lexicon")]);

const vector = selectField("vector", "Vector", ["vector"], () => assetOptions(assets.vectors, "vector")), block = numberField("layer", "Block", "layer");
const pool = selectField("pool", "Reads", ["pool"], () => [["each token", {}], ["the output so far", {pool: "mean"}], ["the prompt", {pool: "prompt"}]]);
const firstProbe = ({name, layers = []} = assets.vectors[0] ?? {}) => ({vector: name, layer: layers[layers.length >> 1]});

const restartAdvice = flag => `Restart it with ${flag} NAME=PATH.`;
const checkFastPath = () => !assets.fast_path && "This model does not take the fast path, which this control needs.";
const checkHead = control => checkFastPath() || control.label === undefined && !labelOptions().length &&
  `This server has no head for its model. Make one with \`tiltlm head train\`. ${restartAdvice("--head")}`;

const checkVector = control => !control.vector && !control.label && !assets.vectors.length &&
  `This server has no vector of yours. Make one with \`tiltlm vector train\`. ${restartAdvice("--vector")}`;

// Returns the previous control's head and label, or else one with the same sentiment, or else the first.
function matchingLabel(carried) {
  const options = labelOptions().map(([, keys]) => keys);
  return options.find(keys => keys.head === carried.head && keys.label === carried.label) ??
    options.find(keys => keys.label === carried.sentiment) ?? options[0];
}

const pplmMethod = (id, name, hint, threshold) => ({
  id, name, hint, assetKey: "label", checkAvailable: checkHead, fields: [label, ...threshold ? [lexicon] : [], step],
  matches: control => control.type === "pplm" && (control.threshold ?? undefined) === threshold && !isBag(control),
  create: carried => ({type: "pplm", ...matchingLabel(carried), threshold}),
});

const constraintMethod = (id, name, field, key, example) => ({
  id, name, fields: [field], hint: "Say in the prompt what you want too, and allow enough tokens.",
  matches: control => control.type === "constraint" && key in control,
  create: () => ({type: "constraint", [key]: example}),
});

// Without `matches`, a method covers the controls whose type is its id. `assetKey` names a key that takes a server asset.
export const METHODS_BY_GOAL = {
  "Wording and topic": [
    {
      id: "niwf", name: "Specific words (NIWF)", hint: "It takes no extra time. Stronger text is less fluent.",
      fields: [selectField("counts", "Counts", ["corpus"], () => [["English", {}], ...assetOptions(assets.corpora, "corpus")]), strength],
      create: () => ({type: "niwf"}),
    },
    {
      id: "ppmi", name: "A corpus's words on a topic (PPMI)", hint: "It favours words that share sentences with yours.",
      fields: [
        selectField("corpus", "Corpus", ["corpus"], () => [...assetOptions(assets.corpora, "corpus"), ["the prompt itself", {corpus: "prompt"}]]),
        listField("words", "Words", "context"), strength,
      ],
      create: carried => ({type: "ppmi", corpus: assets.corpora[0]?.name, context: carried.words ?? ["security"]}),
      assetKey: "corpus", checkAvailable: control => !control.corpus && !assets.corpora.length &&
        `This server has no corpus. ${restartAdvice("--corpus")} Any text file about your topics will do.`,
    },
    {
      id: "bag", name: "A bag of words (PPLM)", hint: "It is slow. Each word must be one token.",
      fields: [listField("words", "Words", "words"), step], checkAvailable: checkFastPath,
      matches: control => control.type === "pplm" && isBag(control),
      create: carried => ({type: "pplm", words: carried.words ?? ["security"]}),
    },
    {
      id: "grounded", name: "The prompt's own wording (grounded)", hint: "It keeps a steered summary close to its article.",
      fields: [numberField("share", "Share", "share")], create: () => ({type: "grounded"}),
    },
  ],
  "Sentiment": [
    {
      id: "sentiment", name: "A sentiment (vector)", hint: "It takes no extra time, and it works in chat.",
      fields: [sentimentSign, sentimentMagnitude], matches: control => control.type === "steer" && control.vector === "sentiment" && !control.when,
      create: carried => ({type: "steer", vector: "sentiment", strength: carried.sentiment === "negative" ? -1 : 1}),
      checkAvailable: () => !assets.packaged_vector && !assets.vectors.some(({name}) => name === "sentiment") &&
        "This server has no sentiment vector. Start it with --vector sentiment, or choose valence.",
    },
    {
      id: "valence", name: "A sentiment, by its words (valence)", hint: "It takes no extra time, but it is weak in chat.",
      fields: [selectField("target", "Sentiment", ["target"], () => SENTIMENTS.map(target => [target, {target}])), lexicon, strength],
      create: carried => ({type: "valence", target: carried.sentiment ?? "positive"}),
    },
    pplmMethod("fixed", "A sentiment (PPLM-FT)", "It is slow. It keeps a change only if that helps the sentiment.", "fixed"),
    pplmMethod("dynamic", "A sentiment (PPLM-DT)", "It is slow. It also aims at the whole text's valence.", "dynamic"),
  ],
  "Any attribute": [
    {
      id: "steer", name: "A style or a topic (vector)", hint: "It takes no extra time. A negative strength steers away.",
      fields: [vector, strength], assetKey: "vector", checkAvailable: checkVector,
      matches: control => control.type === "steer" && !control.when, create: () => ({type: "steer", vector: assets.vectors[0]?.name}),
    },
    {
      id: "conditional", name: "A vector, only where a probe says so", hint: "Add a probe too, to see which readings to expect.",
      fields: [vector, strength, ...[vector, block, pool, numberField("above", "Above", "above")].map(conditionField)],
      assetKey: "vector", checkAvailable: checkVector, matches: control => control.type === "steer" && Boolean(control.when),
      create: () => ({type: "steer", vector: assets.vectors[0]?.name, when: {...firstProbe(), above: 0}}),
    },
    {
      id: "lookahead", name: "A sentiment or a label (look-ahead)", hint: "It keeps the text fluent, and is a few times slower.",
      fields: [label, strength], assetKey: "label", checkAvailable: checkHead,
      create: carried => ({type: "lookahead", ...matchingLabel(carried)}),
    },
    pplmMethod("pplm", "A sentiment or a label (PPLM)", "It takes dozens of times as long as unsteered text."),
    {
      id: "guidance", name: "Away from another prompt (guidance)", hint: "It needs no training, and runs both prompts.",
      fields: [againstField, strength], checkAvailable: checkFastPath, create: () => ({type: "guidance", against: ""}),
    },
  ],
  "Reading": [
    {
      id: "probe", name: "Nothing: colour the text (probe)", hint: "It changes no token. Point at a token to see its reading.",
      fields: [vector, block], assetKey: "vector", checkAvailable: checkVector, create: () => ({type: "probe", ...firstProbe()}),
    },
  ],
  "Rules": [
    {
      id: "ban", name: "Never some phrases (ban)", hint: "They never appear as whole words, in any letter case. A final * covers every ending.",
      fields: [listField("words", "Phrases", "phrases")], create: () => ({type: "ban", phrases: ["amazing"]}),
    },
    constraintMethod("schema", "JSON that fits a schema", schemaField, "json_schema", {type: "object"}),
    constraintMethod("regex", "A regular expression's match", textField("regex", "Expression", "regex"), "regex", "[a-z ]+\\."),
    constraintMethod("choices", "One of a few texts", listField("words", "Texts", "choices"), "choices", ["yes", "no"]),
    constraintMethod("grammar", "A grammar's sentence", textField("grammar", "Lark or GBNF", "grammar", "area"), "grammar", 'start: "yes" | "no"'),
    {
      id: "logit_bias", name: "Single tokens (logit bias)", hint: "Each number is added to its token's logit.",
      fields: [biasField, strength], create: () => ({type: "logit_bias", bias: {}}),
    },
  ],
};

export const METHODS = Object.values(METHODS_BY_GOAL).flat();
const isBag = control => (control.label ?? control.head) == null && Boolean(control.words ?? control.token_ids);

export const methodOf = control => METHODS.find(method => method.matches?.(control) ?? method.id === control.type) ??
  {id: "", name: `${control.type} (from the JSON)`, hint: "Set its fields in the request's JSON, below.", fields: []};

export const unavailableReason = control => assets.model && methodOf(control).checkAvailable?.(control);

// Returns the control with its missing asset filled in, if the server has gained one since it was created.
export function withAssetFilled(control) {
  const {assetKey, create} = methodOf(control);
  return assetKey && control[assetKey] === undefined ? {...create(carriedChoices(control)), ...control} : control;
}

// Returns the server's defaults for the control. For some types they depend on another field.
export function defaultsOf(control) {
  const variants = {pplm: isBag(control) ? "bag" : "head", ppmi: control.corpus === "prompt" ? "prompt" : "corpus", niwf: control.form ?? "log"};
  return assets.defaults[`${control.type}:${variants[control.type]}`] ?? assets.defaults[control.type] ?? {};
}

// Returns the sentiment, words and label that carry over when the user switches this control's method.
export function carriedChoices(control) {
  const byVector = methodOf(control).id === "sentiment" && SENTIMENTS[+(signOf(control) < 0)];
  const sentiment = [byVector, control.target, control.label].find(name => SENTIMENTS.includes(name));
  const words = control.context ?? control.words;
  return {...sentiment && {sentiment}, ...words && {words}, ...(sentiment || "label" in control) && {head: control.head, label: control.label}};
}

// Returns the key and value of a control's strength, or null for one that has none, such as a ban.
export function strengthOf(control) {
  const key = control.type === "pplm" ? "step_size" : "strength", value = control[key] ?? defaultsOf(control)[key];
  return typeof value === "number" ? [key, value] : null;
}
