// The kinds of field that a control can show. Each reads its value from a control, and writes only its own keys.
import {fromJson} from "./json.js";

const own = key => ({read: control => control[key], write: (control, value) => { control[key] = value; }});

export const number = (id, label, key) => ({id, label, key, type: "number", ...own(key)});

export const text = (id, label, key, type = "text") => ({id, label, type, ...own(key)});

export const list = (id, label, key) => ({
  id, label: label + ", between commas", type: "text",
  read: control => [control[key] ?? []].flat().join(", "),
  write: (control, value) => { control[key] = value.split(",").map(word => word.trim()).filter(Boolean); },
});

// `options` gives pairs of a text and the keys that it sets.
export const choice = (id, label, keys, options) => ({
  id, label, options,
  read: control => JSON.stringify(Object.fromEntries(keys.map(key => [key, control[key]]))),
  write: (control, value) => keys.forEach(key => { control[key] = JSON.parse(value)[key]; }),
});

export const schema = {
  id: "schema", label: "JSON Schema", type: "area",
  read: ({json_schema: given}) => typeof given === "string" ? given : JSON.stringify(given),
  write(control, value) {
    try {
      control.json_schema = fromJson(value);
    } catch {  // the server takes it as text too, and says what is wrong with it
      control.json_schema = value;
    }
  },
};

export const biases = {
  id: "bias", label: "Token ids and biases, as 13=-5, 198=2", type: "text",
  read: control => Object.entries(control.bias ?? {}).map(pair => pair.join("=")).join(", "),
  write(control, value) {
    const pairs = value.split(",").filter(pair => pair.trim()).map(pair => pair.split("=").map(part => part.trim()));
    control.bias = Object.fromEntries(pairs.map(([token, bias = ""]) => [token, bias && isFinite(bias) ? +bias : bias]));
  },
};

export const against = {
  id: "against", label: "The other prompt", type: "text",
  read: ({against: given}) => Array.isArray(given) ? given.at(-1)?.content : given,
  write(control, content, isChat) {
    const earlier = Array.isArray(control.against) ? control.against.slice(0, -1) : [];
    control.against = isChat && content ? [...earlier, {role: "user", content}] : content;
  },
};

// The sentiment vector points toward positive, so its sentiment is the sign of its strength. Zero has one too.
export const signOf = control => 1 / Number(control.strength) < 0 ? -1 : 1;

export const side = {
  id: "target", label: "Sentiment", options: () => [["positive", 1], ["negative", -1]],
  read: control => String(signOf(control)),
  write: (control, sign) => { control.strength = sign * Math.abs(control.strength ?? 1); },
};

export const size = {
  ...number("strength", "Strength", "strength"),
  read: control => control.strength && Math.abs(Number(control.strength)),
  write: (control, value) => { control.strength = signOf(control) * Math.abs(Number(value ?? 1)); },
};
