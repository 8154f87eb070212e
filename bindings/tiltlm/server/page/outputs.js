// The texts side by side, as they stream.
import {choicesOf, send} from "./api.js";
import {idOf} from "./cards.js";
import {$, make} from "./dom.js";
import {strengthOf} from "./methods.js";
import {scaled, unsteered} from "./request.js";

const UNMARKED = ["steer", "ban", "constraint"];  // a vector has no lift to report, and a rule lifts all that it leaves

// `on` has what a pane's buttons do: `adopt` gets its request, and `reply` its request and its text.
export function showOutputs(request, scales, signal, on) {
  const stream = !(request.num_beams > 1);  // a search knows no token until its end, so its words cannot be marked either
  const marks = stream && (Object.keys(request.logit_bias ?? {}).length > 0 || request.controls.some(control => !UNMARKED.includes(control.type)));
  const panes = [{id: "plain", title: "Unsteered", note: `seed ${request.seed}`, request: unsteered(request)}];
  for (const [place, scale] of (scales ?? []).entries()) {
    const own = scaled(request, scale), strengths = own.controls.map(strengthOf).filter(Boolean).map(([, value]) => value);
    panes.push({id: `steered-${place + 1}`, title: `${scale} ×`, note: `strength ${strengths.join(", ")}`, request: own, marks, tried: true});
  }
  if (!scales) panes.push({id: "steered", title: "Steered", note: marks && "marked words became twice as likely, or more", request, marks});
  const sections = panes.map(pane => section(pane, on)), warnings = make("ul", {id: "warnings", ariaLabel: "Warnings", ariaLive: "polite"});
  const responses = panes.map(({request, marks}) => send({...request, lift: marks, stream, echo: undefined}, signal));
  const shown = Promise.all(responses).then(() => {  // if any is refused, the last texts stay
    $("warnings").replaceWith(warnings);
    $("outputs").replaceChildren(...sections);
  });
  return Promise.all([shown, ...panes.map(async (pane, place) => fill(sections[place], pane, await responses[place], warnings, on))]);
}

const button = (text, onclick) => make("button", {type: "button", onclick}, text);

const section = ({title, note, request, tried}, on) => make("section", {ariaLabel: title},
  make("h2", {}, title, " ", make("small", {}, note)), make("div", {className: "samples"}),
  make("div", {className: "row"}, tried && button("Use this strength", () => on.adopt(request))));

function newSample({id, request}, index, on) {
  const output = make("span", {id: idOf(id, index)});
  const reply = Object.assign(button("Answer this reply", () => on.reply(request, output.textContent)), {hidden: true});
  const box = make("div", {}, make("p", {}, make("span", {className: "prompt"}, request.prompt), output), reply);
  return {box, output, reply, text: "", lifted: [], pending: false};
}

async function fill(section, pane, response, warnings, on) {
  const samples = Array.from({length: pane.request.n ?? 1}, (_, index) => newSample(pane, index, on));
  section.querySelector(".samples").append(...samples.map(({box}) => box));
  for await (const choice of choicesOf(response)) {
    const unsaid = (choice.warnings ?? []).filter(text => ![...warnings.children].some(item => item.textContent === text));
    warnings.append(...unsaid.map(text => make("li", {}, text)));
    const own = samples[choice.index], more = choice.text ?? (choice.delta ?? choice.message).content;
    own.pending ||= (choice.token_lifts ?? []).some(lift => lift >= Math.LN2);
    if (!more) continue;
    own.text += more;
    own.lifted.push(...Array(more.length).fill(own.pending));
    own.pending = false;
    own.output.replaceChildren(...marked(own.text, own.lifted));
    own.reply.hidden = !pane.request.messages;
  }
}

// A word is marked whole if any of its tokens was lifted.
function marked(text, lifted) {
  return [...text.matchAll(/([\p{L}\p{N}]+(?:['’]\p{L}+)*)|[^\p{L}\p{N}]+/gu)].map(({0: part, 1: word, index}) =>
    word && lifted.slice(index, index + word.length).includes(true) ? make("mark", {}, word) : part);
}
