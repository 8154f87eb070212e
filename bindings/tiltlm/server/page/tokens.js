// Renders an output's text with each token's lift and probe reading.
import {createElement} from "./dom.js";

const rounded = number => Number(number.toPrecision(3));

// `tokens` has the {lift, reading} of each UTF-16 unit's token. A word is marked whole if any of its tokens was lifted.
export function renderTokens(text, tokens) {
  return [...text.matchAll(/([\p{L}\p{N}]+(?:['’]\p{L}+)*)|[^\p{L}\p{N}]+/gu)].flatMap(({0: part, 1: word, index}) => {
    const own = tokens.slice(index, index + part.length);
    const pieces = [...new Set(own)].map(token => renderToken(part.slice(own.indexOf(token), own.lastIndexOf(token) + 1), token));
    return word && own.some(({lift}) => lift >= Math.LN2) ? createElement("mark", {}, ...pieces) : pieces;
  });
}

function renderToken(text, {lift, reading}) {
  const facts = [lift != null && `${rounded(Math.exp(lift))} times as likely`, reading != null && `reading ${rounded(reading)}`].filter(Boolean);
  if (!facts.length) return text;
  const span = createElement("span", {title: facts.join(", "), className: reading == null ? "" : "reading"}, text);
  if (reading != null) span.style.setProperty("--reading", reading);
  return span;
}

// The range of the readings so far. All panes share it, so that their colours can be compared.
export class ReadingScale {
  legend = createElement("p", {id: "legend", hidden: true});
  #low = Infinity;
  #high = -Infinity;

  constructor(sections) {
    this.sections = sections;
  }

  include(reading) {
    [this.#low, this.#high] = [Math.min(this.#low, reading), Math.max(this.#high, reading)];
    for (const {style} of this.sections) {
      style.setProperty("--low", this.#low);
      style.setProperty("--range", this.#high - this.#low || 1);
    }
    this.legend.hidden = false;
    this.legend.textContent = `The first probe's readings run from ${rounded(this.#low)}, with no colour, to ${rounded(this.#high)}.`;
  }
}
