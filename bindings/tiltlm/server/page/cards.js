// Renders a card of form fields for each control of the request.
import {$, createElement} from "./dom.js";
import {readNumber} from "./json.js";
import {METHODS_BY_GOAL, METHODS, carriedChoices, defaultsOf, unavailableReason, methodOf, withAssetFilled} from "./methods.js";

const carried = {}, lastControlByMethod = new Map();  // both survive a switch of method

export const elementId = (name, index) => index ? `${name}-${index + 1}` : name;

// Returns a control for a method, with the settings that it last had and the choices carried over from the last method.
export function newControl(id) {
  const fresh = METHODS.find(method => method.id === id).create(carried);
  const previous = lastControlByMethod.get(id), choiceKey = choices => JSON.stringify([choices.sentiment, choices.label, choices.words]);
  return previous && choiceKey(carriedChoices(previous)) === choiceKey(carriedChoices(fresh)) ? withAssetFilled({...previous}) : {...previous, ...fresh};
}

// `edit` changes the request. Its second argument says whether the form must be rendered again.
export function showCards(controls, edit) {
  $("controls").replaceChildren(...controls.map((control, index) => renderCard(control, index, edit)));
}

function renderCard(control, index, edit) {
  const method = methodOf(control), reason = unavailableReason(control);
  const groups = Object.entries(METHODS_BY_GOAL).map(([label, methods]) =>
    createElement("optgroup", {label}, ...methods.map(({id, name}) => new Option(name, id))));
  const methodSelect = createElement("select", {id: elementId("method", index)}, !method.id && new Option(method.name, ""), ...groups);
  methodSelect.value = method.id;
  methodSelect.oninput = () => edit(({controls}) => {
    Object.assign(carried, carriedChoices(controls[index]));
    lastControlByMethod.set(method.id, controls[index]);
    controls[index] = newControl(methodSelect.value);
  }, true);
  const remove = createElement("button", {type: "button", id: elementId("remove", index), ariaLabel: `Remove control ${index + 1}`}, "Remove");
  remove.onclick = () => edit(({controls}) => controls.splice(index, 1), true) && $("add").focus();
  return createElement("fieldset", {ariaLabel: `Control ${index + 1}`},
    createElement("div", {className: "row"},
      createElement("label", {}, "Steer toward", methodSelect),
      ...method.fields.map(field => renderField(field, control, index, edit)),
      remove),
    createElement("p", {className: reason ? "lack" : "hint"}, reason || method.hint));
}

function renderField(field, control, index, edit) {
  const value = field.read(control) ?? "", input = field.options ? renderSelect(field.options(), value) :
    field.type === "area" ? createElement("textarea", {rows: 2, spellcheck: false}) :
    createElement("input", {type: field.type, step: "any", placeholder: defaultsOf(control)[field.key] ?? ""});
  Object.assign(input, {id: elementId(field.id, index), value});
  input.oninput = () => edit(request => {
    const typed = field.type === "number" ? readNumber(input) : input.value;
    field.write(request.controls[index], typed, Boolean(request.messages));
  }, Boolean(field.options));
  return createElement("label", {className: ["text", "area"].includes(field.type) ? "wide" : ""}, field.label, input);
}

// The current value is always an option, even if the server does not list it.
function renderSelect(options, value) {
  const elements = options.map(([text, keys]) => new Option(text, JSON.stringify(keys)));
  const unlisted = !elements.some(option => option.value === value);
  return createElement("select", {}, unlisted && new Option(Object.values(JSON.parse(value)).join(": ") || "none", value), ...elements);
}
