// Renders the request as Python code, a curl command, a `tiltlm batch` command and a preset.
import {assets, routeOf} from "./api.js";
import {toJson} from "./json.js";
import {splitMessages} from "./request.js";

const CLASS_BY_TYPE = {
  niwf: "NIWF", ppmi: "PPMI", pplm: "PPLM", valence: "Valence", steer: "Steer", guidance: "Guidance",
  lookahead: "Lookahead", ban: "Ban", constraint: "Constraint", grounded: "Grounded", probe: "Probe",
};
const ASSET_LISTS = {corpus: "corpora", head: "heads", lexicon: "lexicons", vector: "vectors"};
const shellQuote = text => /^[\w./:=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
const definedEntries = object => Object.entries(object).filter(([, value]) => value != null);

export function toCurl(request, needsKey) {
  const key = needsKey ? ' -H "authorization: Bearer $TILTLM_API_KEY"' : "";
  return `curl ${shellQuote(new URL(routeOf(request), location).href)} -H 'content-type: application/json'${key} \\\n` +
    `  -d ${shellQuote(JSON.stringify(request))}`;
}

export function toPython(request) {
  const {model, options, controls, fields} = toOfflineRequest(request);
  const expressions = controls.map(({type, ...rest}) => Object.hasOwn(CLASS_BY_TYPE, type) ?
    `${CLASS_BY_TYPE[type]}(${pythonKeywords(rest).join(", ")})` : pythonLiteral({type, ...rest}));
  const names = new Set(["Engine", ...controls.map(({type}) => Object.hasOwn(CLASS_BY_TYPE, type) ? CLASS_BY_TYPE[type] : "Engine")]);
  const {prompt, ...rest} = fields;
  const lines = [...rest.messages ? [] : [pythonLiteral(prompt)], ...pythonKeywords(rest), `controls=[${expressions.join(", ")}]`];
  return [
    `from tiltlm import ${[...names].sort().join(", ")}`, "",
    `engine = Engine(${[pythonLiteral(model), ...pythonKeywords(options)].join(", ")})`,
    "samples = engine.generate(", ...lines.map(line => `    ${line},`), ")", "for sample in samples:", "    print(sample.text)",
  ].join("\n");
}

export function toBatchCommand(request) {
  const {model, options, controls, fields: {prompt, messages, id, metadata, ...fields}} = toOfflineRequest(request);
  const chat = messages ? {chat: true, system: splitMessages(request).system || null} : {};
  const settings = definedEntries({model, ...options, ...chat, ...fields}).flatMap(cliFlags);
  return ["tiltlm batch prompts.txt -o results.jsonl", settings.join(" "), ...cliFlags(["control", controls])].join(" \\\n  ");
}

// A preset has no seed, or every client would get the same reply. Registered names stay, for this server to look up.
export function toPreset(request) {
  const {controls, fields: {prompt, messages, id, metadata, cache_salt, seed, continue_final_message, ...fields}} = toEngineRequest(request);
  return toJson(Object.fromEntries(definedEntries({system: splitMessages(request).system || null, ...fields, controls})));
}

// Only the server knows where its files are, so each registered name becomes a path to fill in.
function toOfflineRequest(request) {
  const {controls, fields} = toEngineRequest(request);
  const withPath = ([key, value]) => [key, key === "when" ? withPaths(value) :
    assets[ASSET_LISTS[key]]?.some(({name}) => name === value) ? `path/to/${value}` : value];
  const withPaths = control => Object.fromEntries(definedEntries(control).map(withPath));
  return {
    model: assets.source, options: {revision: assets.revision, dtype: assets.dtype, weights: assets.weights}, fields,
    controls: controls.map(withPaths),
  };
}

// Of the fields that only OpenAI has, those that change the text are translated, and the others are left out.
function toEngineRequest({controls, logit_bias: bias, ...body}) {
  const fields = Object.fromEntries(definedEntries(body).filter(([key]) => assets.request_fields.includes(key)));
  if (typeof fields.logprobs === "boolean") fields.logprobs = fields.logprobs ? body.top_logprobs ?? 0 : null;
  if (fields.top_p === 0) Object.assign(fields, {top_p: null, top_k: 1});
  return {fields, controls: [...controls, ...bias ? [{type: "logit_bias", bias}] : []]};
}

function cliFlags([key, value]) {
  const flag = key.replaceAll("_", "-");
  if (typeof value === "boolean") {
    return value ? [shellQuote(`--${flag}`)] : ["add_bos", "continue_final_message", "parallel_tool_calls"].includes(key) ? [`--no-${flag}`] : [];
  }
  return (key === "tools" ? [value] : [value].flat()).map(item => `${shellQuote(`--${flag}`)} ${shellQuote(typeof item === "string" ? item : JSON.stringify(item))}`);
}

const pythonKeywords = object => definedEntries(object).map(([key, value]) =>
  /^[a-z_]\w*$/.test(key) ? `${key}=${pythonLiteral(value)}` : `**${pythonLiteral({[key]: value})}`);

function pythonLiteral(value) {
  if (Array.isArray(value)) return `[${value.map(pythonLiteral).join(", ")}]`;
  if (value === null || typeof value === "boolean") return {null: "None", true: "True", false: "False"}[value];
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${pythonLiteral(item)}`).join(", ")}}`;
}
