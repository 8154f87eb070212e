// The request, which is the page's whole state: the form shows it and edits it, and what is sent is what is copied.
import {assets} from "./api.js";
import {against} from "./fields.js";
import {fromJson} from "./json.js";
import {defaultsOf, methodOf, strengthOf} from "./methods.js";

const MOST_SCALES = 6;
const SHAPE = 'The box takes one object, with "prompt" as text or "messages" as turns, and "controls" such as [{"type": "niwf"}].';
const isObject = value => value?.constructor === Object;
const allHave = (items, key) => Array.isArray(items) && items.every(item => isObject(item) && typeof item[key] === "string");

export const newSeed = () => Math.floor(Math.random() * 1e6);

export const first = isChat => whole({
  ...isChat ? {messages: [{role: "user", content: "What is cryptography used for?"}]} : {prompt: "Cryptography is used by"},
  temperature: assets.defaults.request.temperature, controls: [{type: "niwf"}],
});

export function parse(text) {
  let request;
  try {
    request = fromJson(text);
  } catch (error) {
    throw new Error(text.trim() ? `This is not JSON: ${error.message}.` : 'The box is empty: press "Start over".');
  }
  if (!isObject(request) || !allHave(request.controls ??= [], "type")) throw new Error(SHAPE);
  if (request.messages ? !allHave(request.messages, "role") : typeof request.prompt !== "string") throw new Error(SHAPE);
  return request;
}

// With all that chance would decide, or that differs between the server and Python.
export const whole = request => ({
  ...request, max_tokens: request.max_completion_tokens ?? request.max_tokens ?? 48, max_completion_tokens: undefined,
  top_k: request.top_k ?? usualTopK(request), seed: request.seed ?? newSeed(),
});

const withHead = request => request.controls.find(control => ["pplm", "lookahead"].includes(control.type));

export const usualTopK = (request, own = withHead(request)) =>
  own ? own.candidates ?? defaultsOf(own).candidates ?? assets.pplm_top_k : assets.defaults.request.top_k;

// It has the same random numbers, top-k and BOS. Two of OpenAI's fields are controls too.
export const unsteered = request => ({
  ...request.messages ? {} : {add_bos: withHead(request) && true}, ...request, controls: [], logit_bias: undefined, response_format: undefined,
});

export const scaled = (request, scale) => ({
  ...request,
  controls: request.controls.map(control => {
    const [key, value] = strengthOf(control) ?? [];
    return key ? {...control, [key]: value * scale && Number((value * scale).toPrecision(12))} : control;
  }),
});

// Gives each strength to the control that it was tried on, wherever that now is. False if none of them is left.
export function takeStrengths({controls}, tried) {
  const taken = new Set();
  for (const control of tried.controls.filter(strengthOf)) {
    const own = controls.find(own => !taken.has(own) && methodOf(own).name === methodOf(control).name && own.vector === control.vector);
    if (own) taken.add(Object.assign(own, Object.fromEntries([strengthOf(control)])));
  }
  return taken.size > 0;
}

export function scalesIn(text, request) {
  const scales = text.split(/[,\s]+/).filter(Boolean).map(Number);
  if (!scales.length || scales.length > MOST_SCALES || !scales.every(Number.isFinite)) {
    throw new Error(`The box "Times the strength" takes up to ${MOST_SCALES} numbers, such as 0.5, 1, 2.`);
  }
  if (!request.controls.some(strengthOf)) throw new Error('No control here has a strength. Untick "Several strengths".');
  return scales;
}

// A chat is an optional system turn, the earlier turns, and the user's newest, unless the assistant's is to be continued.
export function turnsOf({messages, prompt}) {
  const earlier = [...messages || []], system = earlier[0]?.role === "system" ? earlier.shift().content : "";
  return {system, prompt: earlier.at(-1)?.role === "user" ? earlier.pop().content : prompt, earlier};
}

export function setTurns(request, changes) {
  const {system, earlier, prompt} = {...turnsOf(request), ...changes};
  const turn = (place, role, content) => ({...request.messages.at(place)?.role === role && request.messages.at(place), role, content});
  if (!request.messages) request.prompt = prompt;
  else request.messages = [system && turn(0, "system", system), ...earlier, prompt != null && turn(-1, "user", prompt)].filter(Boolean);
}

// `chat` is the request as it was when it last stopped being a chat, and gives back the turns that a prompt cannot hold.
export function setChat(request, isChat, chat) {
  const prompt = turnsOf(request).prompt ?? "";
  Object.assign(request, {prompt: undefined, messages: isChat ? chat?.messages ?? [] : undefined});
  setTurns(request, {prompt});
  for (const [place, control] of request.controls.entries()) {
    if (control.type !== "guidance") continue;
    const content = against.read(control) ?? "";
    control.against = chat?.controls[place]?.against;
    against.write(control, content, isChat);
  }
}

// Goes on from the reply to `asked`. A system message or a question that was typed since then stays.
export function answer(request, asked, content) {
  const then = turnsOf(asked), now = turnsOf(request);
  const isAnswered = now.prompt === then.prompt && now.earlier.length <= then.earlier.length;
  const system = request.messages ? now.system : then.system;
  Object.assign(request, {prompt: undefined, messages: [...asked.messages, {role: "assistant", content}]});
  setTurns(request, {system, prompt: isAnswered ? "" : now.prompt ?? ""});
}
