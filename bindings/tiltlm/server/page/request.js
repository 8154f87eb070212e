// Functions that parse and edit the request, which is the page's whole state: it is what is shown, sent and copied.
import {assets, usesPreset} from "./api.js";
import {againstField} from "./fields.js";
import {fromJson} from "./json.js";
import {defaultsOf, methodOf, strengthOf} from "./methods.js";

const MAX_SCALES = 6;
const SHAPE_ERROR = 'The box takes one object, with "prompt" as text or "messages" as turns, and "controls" such as [{"type": "niwf"}].';
const isObject = value => value?.constructor === Object;
const allHave = (items, key) => Array.isArray(items) && items.every(item => isObject(item) && typeof item[key] === "string");

export const newSeed = () => Math.floor(Math.random() * 1e6);

export const initialRequest = isChat => withExplicitDefaults({
  ...isChat ? {messages: [{role: "user", content: "What is cryptography used for?"}]} : {prompt: "Cryptography is used by"},
  temperature: assets.defaults.request.temperature, controls: [{type: "niwf"}],
});

export function parseRequest(text) {
  let request;
  try {
    request = fromJson(text);
  } catch (error) {
    throw new Error(text.trim() ? `This is not JSON: ${error.message}.` : 'The box is empty: press "Start over".');
  }
  if (!isObject(request) || !allHave(request.controls ??= [], "type")) throw new Error(SHAPE_ERROR);
  if (request.messages ? !allHave(request.messages, "role") : typeof request.prompt !== "string") throw new Error(SHAPE_ERROR);
  return request;
}

// Fills in the seed, and the defaults that differ between the server and Python, so that the request is reproducible.
export const withExplicitDefaults = request => ({
  ...request, max_tokens: request.max_completion_tokens ?? request.max_tokens ?? 48, max_completion_tokens: undefined,
  top_k: request.top_k ?? defaultTopK(request), seed: request.seed ?? newSeed(),
});

const findHeadControl = request => request.controls.find(control => ["pplm", "lookahead"].includes(control.type));

// A served preset has a top-k of its own, which the request's would override.
export const defaultTopK = (request, control = findHeadControl(request)) => usesPreset(request) ? undefined :
  control ? control.candidates ?? defaultsOf(control).candidates ?? assets.pplm_top_k : assets.defaults.request.top_k;

// Returns the request with no controls but its probes, and the same seed, top-k and BOS. Two of OpenAI's fields and a preset steer too.
export const unsteered = request => ({
  ...request.messages ? {} : {add_bos: findHeadControl(request) && true}, ...request,
  model: undefined, logit_bias: undefined, response_format: undefined,
  controls: request.controls.filter(control => control.type === "probe").map(probe => ({...probe, stop: undefined})),
});

export const scaleStrengths = (request, scale) => ({
  ...request,
  controls: request.controls.map(control => {
    const [key, value] = strengthOf(control) ?? [];
    return key ? {...control, [key]: value * scale && Number((value * scale).toPrecision(12))} : control;
  }),
});

// Copies each strength in `source` to the control of the same method in the request. Returns false if none matches.
export function copyStrengths({controls}, source) {
  const updated = new Set();
  for (const control of source.controls.filter(strengthOf)) {
    const target = controls.find(other => !updated.has(other) && methodOf(other).name === methodOf(control).name && other.vector === control.vector);
    if (target) updated.add(Object.assign(target, Object.fromEntries([strengthOf(control)])));
  }
  return updated.size > 0;
}

export function parseScales(text, request) {
  const scales = text.split(/[,\s]+/).filter(Boolean).map(Number);
  if (!scales.length || scales.length > MAX_SCALES || !scales.every(Number.isFinite)) {
    throw new Error(`The box "Times the strength" takes up to ${MAX_SCALES} numbers, such as 0.5, 1, 2.`);
  }
  if (!request.controls.some(strengthOf)) throw new Error('No control here has a strength. Untick "Several strengths".');
  return scales;
}

// Splits a chat into its system message, history and last user message, which is absent if the assistant's is continued.
export function splitMessages({messages, prompt}) {
  const history = [...messages || []], system = history[0]?.role === "system" ? history.shift().content : "";
  return {system, prompt: history.at(-1)?.role === "user" ? history.pop().content : prompt, history};
}

export function setMessages(request, changes) {
  const {system, history, prompt} = {...splitMessages(request), ...changes};
  const turn = (index, role, content) => ({...request.messages.at(index)?.role === role && request.messages.at(index), role, content});
  if (!request.messages) request.prompt = prompt;
  else request.messages = [system && turn(0, "system", system), ...history, prompt != null && turn(-1, "user", prompt)].filter(Boolean);
}

// Chooses a served preset, or none, and clears the settings that would hide what it does.
export function setPreset(request, name) {
  if (name && !usesPreset(request)) Object.assign(request, {controls: [], temperature: undefined});
  request.model = name || undefined;
}

// Converts between a prompt and a chat. `chat` is the request when it was last a chat, whose history is restored.
export function setChat(request, isChat, chat) {
  const prompt = splitMessages(request).prompt ?? "";
  Object.assign(request, {prompt: undefined, messages: isChat ? chat?.messages ?? [] : undefined});
  setMessages(request, {prompt});
  for (const [index, control] of request.controls.entries()) {
    if (control.type !== "guidance") continue;
    const content = againstField.read(control) ?? "";
    control.against = chat?.controls[index]?.against;
    againstField.write(control, content, isChat);
  }
}

// Appends the assistant's reply to the chat that was sent. A system message or question typed since then is kept.
export function appendReply(request, sent, content) {
  const then = splitMessages(sent), now = splitMessages(request);
  const isAnswered = now.prompt === then.prompt && now.history.length <= then.history.length;
  const system = request.messages ? now.system : then.system;
  Object.assign(request, {prompt: undefined, messages: [...sent.messages, {role: "assistant", content}]});
  setMessages(request, {system, prompt: isAnswered ? "" : now.prompt ?? ""});
}
