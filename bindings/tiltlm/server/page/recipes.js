// The request as Python, as a curl call and as a batch command.
import {assets, routeOf} from "./api.js";
import {turnsOf} from "./request.js";

const CLASSES = {
  niwf: "NIWF", ppmi: "PPMI", pplm: "PPLM", valence: "Valence", steer: "Steer", guidance: "Guidance",
  lookahead: "Lookahead", ban: "Ban", constraint: "Constraint", grounded: "Grounded",
};
const KINDS = {corpus: "corpora", head: "heads", lexicon: "lexicons", vector: "vectors"};
const quoted = text => /^[\w./:=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
const given = object => Object.entries(object).filter(([, value]) => value != null);

export function curl(request, needsKey) {
  const key = needsKey ? ' -H "authorization: Bearer $TILTLM_API_KEY"' : "";
  return `curl ${quoted(new URL(routeOf(request), location).href)} -H 'content-type: application/json'${key} \\\n` +
    `  -d ${quoted(JSON.stringify(request))}`;
}

export function python(request) {
  const {model, options, controls, fields} = offline(request);
  const made = controls.map(({type, ...own}) => Object.hasOwn(CLASSES, type) ?
    `${CLASSES[type]}(${keywords(own).join(", ")})` : literal({type, ...own}));
  const names = new Set(["Engine", ...controls.map(({type}) => Object.hasOwn(CLASSES, type) ? CLASSES[type] : "Engine")]);
  const {prompt, ...rest} = fields;
  const lines = [...rest.messages ? [] : [literal(prompt)], ...keywords(rest), `controls=[${made.join(", ")}]`];
  return [
    `from tiltlm import ${[...names].sort().join(", ")}`, "",
    `engine = Engine(${[literal(model), ...keywords(options)].join(", ")})`,
    "samples = engine.generate(", ...lines.map(line => `    ${line},`), ")", "for sample in samples:", "    print(sample.text)",
  ].join("\n");
}

export function batch(request) {
  const {model, options, controls, fields: {prompt, messages, id, metadata, ...fields}} = offline(request);
  const chat = messages ? {chat: true, system: turnsOf(request).system || null} : {};
  const settings = given({model, ...options, ...chat, ...fields}).flatMap(flags);
  return ["tiltlm batch prompts.txt -o results.jsonl", settings.join(" "), ...flags(["control", controls])].join(" \\\n  ");
}

// Only the server knows where its files are, so each registered name becomes a path to fill in.
// Of OpenAI's own fields, those that change the text are translated, and the others are left out.
function offline({controls, logit_bias: bias, ...asked}) {
  const fields = Object.fromEntries(given(asked).filter(([key]) => assets.request_fields.includes(key)));
  if (typeof fields.logprobs === "boolean") fields.logprobs = fields.logprobs ? asked.top_logprobs ?? 0 : null;
  if (fields.top_p === 0) Object.assign(fields, {top_p: null, top_k: 1});
  const withPath = ([key, value]) => [key, assets[KINDS[key]]?.some(({name}) => name === value) ? `path/to/${value}` : value];
  return {
    model: assets.source, options: {revision: assets.revision, dtype: assets.dtype, weights: assets.weights}, fields,
    controls: [...controls, ...bias ? [{type: "logit_bias", bias}] : []].map(control => Object.fromEntries(given(control).map(withPath))),
  };
}

function flags([key, value]) {
  const flag = key.replaceAll("_", "-");
  if (typeof value === "boolean") {
    return value ? [quoted(`--${flag}`)] : ["add_bos", "continue_final_message"].includes(key) ? [`--no-${flag}`] : [];
  }
  return [value].flat().map(one => `${quoted(`--${flag}`)} ${quoted(typeof one === "string" ? one : JSON.stringify(one))}`);
}

const keywords = object => given(object).map(([key, value]) =>
  /^[a-z_]\w*$/.test(key) ? `${key}=${literal(value)}` : `**${literal({[key]: value})}`);

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null || typeof value === "boolean") return {null: "None", true: "True", false: "False"}[value];
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, own]) => `${JSON.stringify(key)}: ${literal(own)}`).join(", ")}}`;
}
