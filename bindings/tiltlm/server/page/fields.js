// The form field types. Each reads its value from a control, and writes back only the keys that it edits.
import {fromJson} from "./json.js";

const accessors = key => ({read: control => control[key], write: (control, value) => { control[key] = value; }});

export const numberField = (id, label, key) => ({id, label, key, type: "number", ...accessors(key)});

export const textField = (id, label, key, type = "text") => ({id, label, type, ...accessors(key)});

export const listField = (id, label, key) => ({
  id, label: label + ", between commas", type: "text",
  read: control => [control[key] ?? []].flat().join(", "),
  write: (control, value) => { control[key] = value.split(",").map(word => word.trim()).filter(Boolean); },
});

// `options` returns pairs of an option's text and the keys that it sets.
export const selectField = (id, label, keys, options) => ({
  id, label, options,
  read: control => JSON.stringify(Object.fromEntries(keys.map(key => [key, control[key]]))),
  write: (control, value) => keys.forEach(key => { control[key] = JSON.parse(value)[key]; }),
});

// A field of the probe in a control's `when`.
export const conditionField = field => ({
  ...field, id: `when-${field.id}`, label: `Probe: ${field.label.toLowerCase()}`, key: undefined,
  read: control => field.read(control.when), write: (control, value) => field.write(control.when, value),
});

export const schemaField = {
  id: "schema", label: "JSON Schema", type: "area",
  read: ({json_schema: value}) => typeof value === "string" ? value : JSON.stringify(value),
  write(control, value) {
    try {
      control.json_schema = fromJson(value);
    } catch {  // the server takes it as text too, and says what is wrong with it
      control.json_schema = value;
    }
  },
};

export const biasField = {
  id: "bias", label: "Token ids and biases, as 13=-5, 198=2", type: "text",
  read: control => Object.entries(control.bias ?? {}).map(pair => pair.join("=")).join(", "),
  write(control, value) {
    const pairs = value.split(",").filter(pair => pair.trim()).map(pair => pair.split("=").map(part => part.trim()));
    control.bias = Object.fromEntries(pairs.map(([token, bias = ""]) => [token, bias && isFinite(bias) ? +bias : bias]));
  },
};

export const againstField = {
  id: "against", label: "The other prompt", type: "text",
  read: ({against: value}) => Array.isArray(value) ? value.at(-1)?.content : value,
  write(control, content, isChat) {
    const history = Array.isArray(control.against) ? control.against.slice(0, -1) : [];
    control.against = isChat && content ? [...history, {role: "user", content}] : content;
  },
};

// The sentiment vector points toward positive, so its sentiment is the sign of its strength. Zero has one too.
export const signOf = control => 1 / Number(control.strength) < 0 ? -1 : 1;

export const sentimentSign = {
  id: "target", label: "Sentiment", options: () => [["positive", 1], ["negative", -1]],
  read: control => String(signOf(control)),
  write: (control, sign) => { control.strength = sign * Math.abs(control.strength ?? 1); },
};

export const sentimentMagnitude = {
  ...numberField("strength", "Strength", "strength"),
  read: control => control.strength && Math.abs(Number(control.strength)),
  write: (control, value) => { control.strength = signOf(control) * Math.abs(Number(value ?? 1)); },
};
