// The request, which is the page's whole state: the form shows it and edits it, and what is sent is what is copied.
import {against} from "./fields.js";
import {strengthOf} from "./methods.js";

const MOST_SCALES = 6;
const SHAPE = 'The box "The whole request as JSON" takes one object, with a "prompt" as text or "messages" as a list ' +
  'of turns, and "controls" as a list such as [{"type": "niwf"}].';
const isObject = value => value?.constructor === Object;
const allHave = (items, key) => Array.isArray(items) && items.every(item => isObject(item) && typeof item[key] === "string");

export const newSeed = () => Math.floor(Math.random() * 1e6);

export function first(isChat) {
  const request = {prompt: isChat ? "What is cryptography used for?" : "Cryptography is used by"};
  setChat(request, isChat);
  return whole({...request, temperature: 1, controls: [{type: "niwf"}]});
}

export function parse(text) {
  let request;
  try {
    request = JSON.parse(text);
  } catch (error) {
    throw new Error(`${SHAPE} ${text.trim() ? `It is not JSON: ${error.message}.` : 'It is empty: press "Start over".'}`);
  }
  if (!isObject(request) || !allHave(request.controls ??= [], "type")) throw new Error(SHAPE);
  if (request.messages ? !allHave(request.messages, "role") : typeof request.prompt !== "string") throw new Error(SHAPE);
  return request;
}

// With all that chance would decide, or that differs between the server and Python.
export const whole = request => ({
  ...request, max_tokens: request.max_tokens ?? 48, top_k: request.top_k ?? usualTopK(request), seed: request.seed ?? newSeed(),
});

const withHead = request => request.controls.find(control => ["pplm", "lookahead"].includes(control.type));

export const usualTopK = request => withHead(request) ? withHead(request).candidates ?? 10 : 50;

// It has the same random numbers, top-k and BOS.
export const unsteered = request => ({
  ...request.messages ? {} : {add_bos: withHead(request) && true}, ...request, controls: [],
});

export const scaled = (request, scale) => ({
  ...request,
  controls: request.controls.map(control => {
    const [key, value] = strengthOf(control) ?? [];
    return key ? {...control, [key]: Number((value * scale).toPrecision(12))} : control;
  }),
});

export function scalesIn(text, request) {
  const scales = text.split(/[,\s]+/).filter(Boolean).map(Number);
  if (!scales.length || scales.length > MOST_SCALES || !scales.every(Number.isFinite)) {
    throw new Error(`The box "Times the strength" takes up to ${MOST_SCALES} numbers, such as 0.5, 1, 2.`);
  }
  if (!request.controls.some(strengthOf)) throw new Error('No control here has a strength. Untick "Several strengths".');
  return scales;
}

// A chat is an optional system turn, the earlier turns, and the user's newest.
export function turnsOf({messages = [], prompt}) {
  const earlier = [...messages], system = earlier[0]?.role === "system" ? earlier.shift().content : "";
  return {system, prompt: earlier.at(-1)?.role === "user" ? earlier.pop().content : prompt ?? "", earlier};
}

export function setTurns(request, changes) {
  const {system, earlier, prompt} = {...turnsOf(request), ...changes};
  if (!request.messages) request.prompt = prompt;
  else request.messages = [...system ? [{role: "system", content: system}] : [], ...earlier, {role: "user", content: prompt}];
}

export function setChat(request, isChat) {
  const {prompt} = turnsOf(request);
  Object.assign(request, {prompt: undefined, messages: isChat ? [] : undefined});
  setTurns(request, {prompt});
  for (const control of request.controls ?? []) {
    if (control.type === "guidance") against.write(control, against.read(control) ?? "", isChat);
  }
}
