// A box of fields for each control of the request.
import {$, make} from "./dom.js";
import {numberIn} from "./json.js";
import {GOALS, METHODS, choicesIn, defaultsOf, lackOf, methodOf, stocked} from "./methods.js";

const kept = {}, earlier = new Map();  // the latest choices; and each method's control, as it was last left

export const idOf = (name, place) => place ? `${name}-${place + 1}` : name;

export function newControl(id) {
  const fresh = METHODS.find(method => method.id === id).start(kept);
  const before = earlier.get(id), same = choices => JSON.stringify([choices.sentiment, choices.label, choices.words]);
  return before && same(choicesIn(before)) === same(choicesIn(fresh)) ? stocked({...before}) : {...before, ...fresh};
}

// `edit` changes the request. Its second argument says whether the form must be drawn again.
export function showCards(controls, edit) {
  $("controls").replaceChildren(...controls.map((control, place) => card(control, place, edit)));
}

function card(control, place, edit) {
  const method = methodOf(control), lack = lackOf(control);
  const groups = Object.entries(GOALS).map(([label, methods]) =>
    make("optgroup", {label}, ...methods.map(({id, name}) => new Option(name, id))));
  const chooser = make("select", {id: idOf("method", place)}, !method.id && new Option(method.name, ""), ...groups);
  chooser.value = method.id;
  chooser.oninput = () => edit(({controls}) => {
    Object.assign(kept, choicesIn(controls[place]));
    earlier.set(method.id, controls[place]);
    controls[place] = newControl(chooser.value);
  }, true);
  const remove = make("button", {type: "button", id: idOf("remove", place), ariaLabel: `Remove control ${place + 1}`}, "Remove");
  remove.onclick = () => edit(({controls}) => controls.splice(place, 1), true) && $("add").focus();
  return make("fieldset", {ariaLabel: `Control ${place + 1}`},
    make("div", {className: "row"},
      make("label", {}, "Steer toward", chooser),
      ...method.fields.map(field => labelled(field, control, place, edit)),
      remove),
    make("p", {className: lack ? "lack" : "hint"}, lack || method.hint));
}

function labelled(field, control, place, edit) {
  const value = field.read(control) ?? "", input = field.options ? chooserOf(field.options(), value) :
    field.type === "area" ? make("textarea", {rows: 2, spellcheck: false}) :
    make("input", {type: field.type, step: "any", placeholder: defaultsOf(control)[field.key] ?? ""});
  Object.assign(input, {id: idOf(field.id, place), value});
  input.oninput = () => edit(request => {
    const given = field.type === "number" ? numberIn(input) : input.value;
    field.write(request.controls[place], given, Boolean(request.messages));
  }, Boolean(field.options));
  return make("label", {className: ["text", "area"].includes(field.type) ? "wide" : ""}, field.label, input);
}

// What the JSON has is on offer too, even if the server does not list it.
function chooserOf(options, value) {
  const made = options.map(([text, keys]) => new Option(text, JSON.stringify(keys)));
  const unlisted = !made.some(option => option.value === value);
  return make("select", {}, unlisted && new Option(Object.values(JSON.parse(value)).join(": ") || "none", value), ...made);
}
