// The page's entry point: keeps the form in sync with the request's JSON, and runs the request.
import {assets, loadAssets, usesPreset} from "./api.js";
import {elementId, newControl, showCards} from "./cards.js";
import {$, copyToClipboard, createElement, download} from "./dom.js";
import {readNumber, toJson} from "./json.js";
import {unavailableReason, withAssetFilled} from "./methods.js";
import {showOutputs} from "./outputs.js";
import {toBatchCommand, toCurl, toPreset, toPython} from "./recipes.js";
import {appendReply, initialRequest, newSeed, parseRequest, parseScales, setChat, setMessages, setPreset, copyStrengths, splitMessages, defaultTopK, withExplicitDefaults} from "./request.js";

const NUMBER_FIELDS = {"tokens": "max_tokens", "temperature": "temperature", "top-k": "top_k", "seed": "seed"};
const STORAGE_KEY = "tiltlm " + location.pathname, INVALID_JSON = "The JSON must be fixed first.";
const SERVER_ONLY = 'Only the server has this preset\'s file. Choose "none" as the served preset to get this.';
const OFFLINE_FORMS = {python: toPython, batch: toBatchCommand, preset: toPreset};
let running = null, untouched = true;
let lastChat = null, undoJson = null;  // the JSON when "Chat" was last unticked, and before the last action
let pendingInput = {};  // by id, the state of each field that was typed in while the JSON was broken

const showError = error => { if (error.name !== "AbortError") $("error").textContent = error.message; };

// Returns the request in the JSON box or, if that is invalid, shows the error beside the box.
function readRequest() {
  try {
    $("json-error").textContent = "";
    return parseRequest($("json").value);
  } catch (error) {
    $("json-error").textContent = error.message;
    $("request").open = true;
  }
}

// Applies `change` to the request's JSON, keeping the user's other edits. A change that redraws the form can be undone.
function edit(change, redraw = false) {
  const request = readRequest(), topK = request && defaultTopK(request);
  untouched = false;
  if (!request) return;
  change(request);
  if (request.top_k === topK) request.top_k = defaultTopK(request);
  return setJson(toJson(request), redraw);
}

function setJson(text, redraw) {
  if (redraw && text !== $("json").value) undoJson = $("json").value;
  $("json").value = text;
  return render(redraw);
}

// Updates the code snippets and, with `redraw`, the form. Replays what was typed while the JSON was invalid.
function render(redraw) {
  const request = readRequest(), focused = document.activeElement.id, typed = Object.entries(pendingInput);
  if (request) {
    [$("error").textContent, pendingInput] = ["", {}];
    if (redraw) showForm(request);
    if (focused) $(focused)?.focus();
    $("curl").value = toCurl(request, !$("key-form").hidden);
    for (const [id, convert] of assets.model ? Object.entries(OFFLINE_FORMS) : []) $(id).value = usesPreset(request) ? SERVER_ONLY : convert(request);
  }
  for (const [id, state] of typed) if ($(id)) Object.assign($(id), state).oninput?.();
  return request;
}

function showForm(request) {
  const {system, history, prompt} = splitMessages(request), isChat = Boolean(request.messages);
  $("served-row").hidden = !assets.presets.length;
  $("served").replaceChildren(new Option("none", ""), ...assets.presets.map(({name}) => new Option(name, name, false, name === request.model)));
  $("chat-row").hidden = !(isChat || assets.chat);
  $("system-field").hidden = $("new-chat").hidden = !($("chat").checked = isChat);
  [$("system").value, $("prompt").value] = [system, prompt ?? ""];
  $("turns").replaceChildren(...history.map(turn => createElement("li", {}, createElement("small", {}, turn.role + ": "), turn.content)));
  for (const [id, key] of Object.entries(NUMBER_FIELDS)) $(id).value = request[key] ?? "";
  $("temperature").placeholder = usesPreset(request) ? "" : assets.defaults.request.temperature ?? "";
  $("scales-field").hidden = !$("sweep").checked;
  showCards(request.controls, edit);
}

const startOver = () => setJson(toJson(initialRequest(assets.chat)), true);

// Loads the server's assets. It is called before each run too, since the server may have restarted with others.
async function connect() {
  const isFirst = !assets.model;
  await loadAssets();
  $("model").textContent = assets.model;
  if (untouched && isFirst) startOver();
  else edit(request => { request.controls = request.controls.map(withAssetFilled); }, true);
}

// The buttons are never disabled, since a disabled one loses the keyboard's focus.
function setRunning(controller, status) {
  running = controller;
  $("stop").ariaDisabled = !controller;
  $("run").ariaDisabled = $("again").ariaDisabled = Boolean(controller);
  $("status").textContent = status;
}

async function generate(withNewSeed, signal) {
  await connect();
  const request = edit(draft => Object.assign(draft, withExplicitDefaults(draft), withNewSeed && {seed: newSeed()}), true);
  if (!request) {
    $("json-error").scrollIntoView({block: "center"});
    return INVALID_JSON;
  }
  const reason = request.controls.map(unavailableReason).find(Boolean);
  if (reason) throw new Error(reason);
  await showOutputs(request, $("sweep").checked ? parseScales($("scales").value, request) : null, signal, {useStrength, reply});
  return "Done.";
}

const useStrength = source => edit(request => {
  $("sweep").checked = !copyStrengths(request, source);
  $("status").textContent = $("sweep").checked ? "That control is no longer in the request." : "The request has that strength now.";
}, true);

const reply = (sent, content) => edit(request => appendReply(request, sent, content), true) && $("prompt").focus();

$("form").onsubmit = async event => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController(), "Writing…");
  const status = await generate(event.submitter === $("again"), running.signal).catch(error => {
    showError(error);
    return error.name === "AbortError" ? "Stopped." : "";
  });
  running.abort();
  setRunning(null, status);
};
$("stop").onclick = () => running?.abort();
$("key-form").onsubmit = event => { event.preventDefault(); connect().catch(showError); };

$("prompt").oninput = () => edit(request => setMessages(request, {prompt: $("prompt").value}));
$("prompt").onkeydown = event => { if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit(); };
$("system").oninput = () => edit(request => setMessages(request, {system: $("system").value}));
$("chat").oninput = () => edit(request => {
  if (request.messages) lastChat = toJson(request);
  setChat(request, $("chat").checked, lastChat && parseRequest(lastChat));
}, true);
$("served").oninput = () => edit(request => setPreset(request, $("served").value), true);
$("new-chat").onclick = () => edit(request => setMessages(request, {history: [], prompt: $("prompt").value}), true);
$("undo").onclick = () => undoJson && setJson(undoJson, true);  // a second press undoes the first
for (const [id, key] of Object.entries(NUMBER_FIELDS)) $(id).oninput = () => edit(request => { request[key] = readNumber($(id)); });
$("sweep").oninput = () => { $("scales-field").hidden = !$("sweep").checked; };
$("add").onclick = () => {
  const request = edit(({controls}) => controls.push(newControl(controls.length ? "valence" : "niwf")), true);
  if (request) $(elementId("method", request.controls.length - 1)).focus();
};

$("form").oninput = ({target: {id, value, checked}}) => { if (!readRequest()) pendingInput[id] = {value, checked}; };
$("json").oninput = () => {
  untouched = false;
  if (!render(true)) $("json-error").scrollIntoView({block: "nearest"});
};
$("reset").onclick = startOver;
for (const button of document.querySelectorAll("[data-copy], #download")) {
  const status = createElement("small", {role: "status"});
  button.after(status);
  button.onclick = async () => {
    const request = edit(draft => Object.assign(draft, withExplicitDefaults(draft)), true), box = $(button.dataset.copy ?? "preset");
    const obstacle = !request ? INVALID_JSON : box.value === SERVER_ONLY && SERVER_ONLY;
    const fileName = `${$("preset-name").value.trim() || $("preset-name").placeholder}.json`;
    status.textContent = " " + (obstacle || (button.dataset.copy ? await copyToClipboard(box) : download(box, fileName)));
  };
}

// The tab keeps the request, and never the key.
addEventListener("pagehide", () => {
  if (!untouched) sessionStorage.setItem(STORAGE_KEY, JSON.stringify([$("json").value, $("sweep").checked, $("scales").value, lastChat, pendingInput]));
});

startOver();
if (sessionStorage.getItem(STORAGE_KEY)) {
  [$("json").value, $("sweep").checked, $("scales").value, lastChat, pendingInput = {}] = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  $("json").oninput();
}
connect().catch(showError);
