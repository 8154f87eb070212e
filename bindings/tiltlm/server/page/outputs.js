// Renders the steered and unsteered outputs side by side, as they stream.
import {assets, readChoices, sendRequest, usesPreset} from "./api.js";
import {elementId} from "./cards.js";
import {$, createElement} from "./dom.js";
import {strengthOf} from "./methods.js";
import {scaleStrengths, unsteered} from "./request.js";
import {ReadingScale, renderTokens} from "./tokens.js";

// A mask lifts every token that it allows, and a vector's lift is measured only on the fast path.
const hasLift = ({type}) => !["ban", "constraint", "probe"].includes(type) && (type !== "steer" || assets.fast_path);

// Sends a request for each pane. Its buttons call `handlers.useStrength(request)` and `handlers.reply(request, text)`.
export function showOutputs(request, scales, signal, handlers) {
  const stream = !(request.num_beams > 1);  // beam search cannot stream, and so reports no lifts to highlight
  const marks = stream && (Object.keys(request.logit_bias ?? {}).length > 0 || request.controls.some(hasLift));
  const panes = [{id: "plain", title: "Unsteered", note: `${usesPreset(request) ? "no preset, " : ""}seed ${request.seed}`, request: unsteered(request)}];
  for (const [index, scale] of (scales ?? []).entries()) {
    const variant = scaleStrengths(request, scale), strengths = variant.controls.map(strengthOf).filter(Boolean).map(([, value]) => value);
    panes.push({id: `steered-${index + 1}`, title: `${scale} ×`, note: `strength ${strengths.join(", ")}`, request: variant, marks, isSweep: true});
  }
  if (!scales) panes.push({id: "steered", title: "Steered", note: marks && "marked words became twice as likely, or more", request, marks});
  const sections = panes.map(pane => renderSection(pane, handlers)), warnings = createElement("ul", {id: "warnings", ariaLabel: "Warnings", ariaLive: "polite"});
  const readingScale = new ReadingScale(sections), responses = panes.map(({request, marks}) => sendRequest({...request, lift: marks, stream, echo: undefined}, signal));
  const shown = Promise.all(responses).then(() => {  // if any is rejected, the previous outputs stay
    $("warnings").replaceWith(warnings);
    $("outputs").replaceChildren(...sections);
    $("legend").replaceWith(readingScale.legend);
  });
  return Promise.all([shown, ...panes.map(async (pane, index) => streamIntoPane(sections[index], pane, await responses[index], warnings, readingScale, handlers))]);
}

const button = (text, onclick) => createElement("button", {type: "button", onclick}, text);

const renderSection = ({title, note, request, isSweep}, handlers) => createElement("section", {ariaLabel: title},
  createElement("h2", {}, title, " ", createElement("small", {}, note)), createElement("div", {className: "samples"}),
  createElement("div", {className: "row"}, isSweep && button("Use this strength", () => handlers.useStrength(request))));

function renderSample({id, request}, index, handlers) {
  const output = createElement("span", {id: elementId(id, index)});
  const reply = Object.assign(button("Answer this reply", () => handlers.reply(request, output.textContent)), {hidden: true});
  const reasoning = createElement("details", {className: "reasoning", open: true, hidden: true}, createElement("summary", {}, "Reasoning"), createElement("div"));
  const answer = createElement("p", {}, createElement("span", {className: "prompt"}, request.prompt), output), calls = createElement("div", {className: "calls"});
  return {box: createElement("div", {}, reasoning, answer, calls, reply), output, reasoning, calls, reply, text: "", tokens: [], pending: {}};
}

async function streamIntoPane(section, pane, response, warnings, scale, handlers) {
  const samples = Array.from({length: pane.request.n ?? 1}, (_, index) => renderSample(pane, index, handlers));
  section.querySelector(".samples").append(...samples.map(({box}) => box));
  for await (const choice of readChoices(response)) {
    const newWarnings = (choice.warnings ?? []).filter(text => ![...warnings.children].some(item => item.textContent === text));
    warnings.append(...newWarnings.map(text => createElement("li", {}, text)));
    const sample = samples[choice.index], {content: delta = choice.text, reasoning, tool_calls: calls} = choice.delta ?? choice.message ?? {};
    // A token's text may come with a later token's, as when it holds half of a character.
    for (const lift of choice.token_lifts ?? []) sample.pending.lift = Math.max(lift, sample.pending.lift ?? -Infinity);
    // A reading comes with the token that was drawn from its position, and so is of the token before.
    const [reading] = choice.readings?.[0] ?? [], previous = sample.tokens.at(-1);
    if (previous && reading != null && previous.reading == null) scale.include(previous.reading = reading);
    if (reasoning) {
      sample.reasoning.hidden = false;
      sample.reasoning.lastChild.append(reasoning);
      if (!delta) sample.pending = {};  // a lifted token of the reasoning marks no word of the answer
    }
    sample.calls.append(...(calls ?? []).map(call => createElement("div", {}, `Calls ${call.function.name}(${call.function.arguments})`)));
    if (delta) {
      sample.text += delta;
      sample.tokens.push(...Array(delta.length).fill(sample.pending));
      sample.pending = {};
    }
    sample.output.replaceChildren(...renderTokens(sample.text, sample.tokens));
    sample.reply.hidden = !(pane.request.messages && sample.text);
  }
}
