// The texts side by side, as they stream.
import {choices} from "./api.js";
import {$, make} from "./dom.js";
import {strengthOf} from "./methods.js";
import {scaled, unsteered} from "./request.js";

const UNMARKED = ["steer", "ban", "constraint"];  // a vector has no lift to report, and a rule lifts all that it leaves

// `on` has what a pane's buttons do: `adopt` gets its request, and `reply` its request and its text.
export function showOutputs(request, scales, signal, on) {
  const marks = request.controls.some(control => !UNMARKED.includes(control.type));
  const panes = [{id: "plain", title: "Unsteered", note: `seed ${request.seed}`, request: unsteered(request)}];
  for (const [place, scale] of (scales ?? []).entries()) {
    const own = scaled(request, scale), strengths = own.controls.map(strengthOf).filter(Boolean).map(([, value]) => value);
    panes.push({id: `steered-${place + 1}`, title: `${scale} ×`, note: `strength ${strengths.join(", ")}`, request: own, marks, tried: true});
  }
  if (!scales) panes.push({id: "steered", title: "Steered", note: marks && "marked words became twice as likely, or more", request, marks});
  $("warnings").replaceChildren();
  $("outputs").replaceChildren(...panes.map(pane => section(pane, on)));
  return Promise.all(panes.map(pane => stream(pane, signal)));
}

function section({id, title, note, request, tried}, on) {
  const output = make("span", {id}), button = (text, onclick) => make("button", {type: "button", onclick}, text);
  return make("section", {ariaLabel: title},
    make("h2", {}, title, " ", make("small", {}, note)),
    make("p", {}, make("span", {className: "prompt"}, request.prompt), output),
    make("div", {className: "row"},
      tried && button("Use this strength", () => on.adopt(request)),
      request.messages && button("Answer this reply", () => on.reply(request, output.textContent))));
}

async function stream({id, request, marks}, signal) {
  const output = $(id), lifted = [];
  let text = "", pending = false;
  for await (const choice of choices({...request, lift: marks}, signal)) {
    (choice.warnings ?? []).forEach(warn);
    if (choice.index) continue;  // of several samples, the first is shown
    const more = choice.text ?? choice.delta.content;
    pending ||= (choice.token_lifts ?? []).some(lift => lift >= Math.LN2);
    if (!more) continue;
    text += more;
    lifted.push(...Array(more.length).fill(pending));
    pending = false;
    output.replaceChildren(...marked(text, lifted));
  }
}

function warn(text) {
  if (![...$("warnings").children].some(item => item.textContent === text)) $("warnings").append(make("li", {}, text));
}

// A word is marked whole if any of its tokens was lifted.
function marked(text, lifted) {
  return [...text.matchAll(/([\p{L}\p{N}]+(?:['’]\p{L}+)*)|[^\p{L}\p{N}]+/gu)].map(({0: part, 1: word, index}) =>
    word && lifted.slice(index, index + word.length).includes(true) ? make("mark", {}, word) : part);
}
