// Ties the form to the request in the JSON box, and runs it.
import {assets, loadAssets} from "./api.js";
import {idOf, newControl, showCards} from "./cards.js";
import {$, copy, make} from "./dom.js";
import {numberIn, toJson} from "./json.js";
import {lackOf, stocked} from "./methods.js";
import {showOutputs} from "./outputs.js";
import {batch, curl, python} from "./recipes.js";
import {answer, first, newSeed, parse, scalesIn, setChat, setTurns, takeStrengths, turnsOf, usualTopK, whole} from "./request.js";

const NUMBERS = {"tokens": "max_tokens", "temperature": "temperature", "top-k": "top_k", "seed": "seed"};
const SAVED = "tiltlm " + location.pathname, BROKEN = "The JSON must be mended first.";
let running = null, untouched = true;
let lastChat = null, beforeAction = null;  // the JSON when "Chat" was last unticked, and before the last action
let waiting = {};  // by id, the state of each field that was typed in while the JSON was broken

const showError = error => { if (error.name !== "AbortError") $("error").textContent = error.message; };

// The request in the JSON box. If it cannot be read, the cause is shown beside the box.
function current() {
  try {
    $("json-error").textContent = "";
    return parse($("json").value);
  } catch (error) {
    $("json-error").textContent = error.message;
    $("request").open = true;
  }
}

// A change touches only its own keys, so edits by hand are kept. One that redraws the form can be undone.
function edit(change, redraw = false) {
  const request = current(), topK = request && usualTopK(request);
  untouched = false;
  if (!request) return;
  change(request);
  if (request.top_k === topK) request.top_k = usualTopK(request);
  return put(toJson(request), redraw);
}

function put(text, redraw) {
  if (redraw && text !== $("json").value) beforeAction = $("json").value;
  $("json").value = text;
  return show(redraw);
}

function show(redraw) {
  const request = current(), focused = document.activeElement.id, typed = Object.entries(waiting);
  if (request) {
    [$("error").textContent, waiting] = ["", {}];
    if (redraw) showForm(request);
    if (focused) $(focused)?.focus();
    $("curl").value = curl(request, !$("key-form").hidden);
    if (assets.model) [$("python").value, $("batch").value] = [python(request), batch(request)];
  }
  for (const [id, state] of typed) if ($(id)) Object.assign($(id), state).oninput?.();
  return request;
}

function showForm(request) {
  const {system, earlier, prompt} = turnsOf(request), isChat = Boolean(request.messages);
  $("chat-row").hidden = !(isChat || assets.chat);
  $("system-field").hidden = $("new-chat").hidden = !($("chat").checked = isChat);
  [$("system").value, $("prompt").value] = [system, prompt ?? ""];
  $("turns").replaceChildren(...earlier.map(turn => make("li", {}, make("small", {}, turn.role + ": "), turn.content)));
  for (const [id, key] of Object.entries(NUMBERS)) $(id).value = request[key] ?? "";
  $("temperature").placeholder = assets.defaults.request.temperature ?? "";
  $("scales-field").hidden = !$("sweep").checked;
  showCards(request.controls, edit);
}

const startOver = () => put(toJson(first(assets.chat)), true);

// Before each run too, since the server may have been restarted with other files.
async function connect() {
  const isFirst = !assets.model;
  await loadAssets();
  $("model").textContent = assets.model;
  if (untouched && isFirst) startOver();
  else edit(request => { request.controls = request.controls.map(stocked); }, true);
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
  const request = edit(own => Object.assign(own, whole(own), withNewSeed && {seed: newSeed()}), true);
  if (!request) {
    $("json-error").scrollIntoView({block: "center"});
    return BROKEN;
  }
  const lack = request.controls.map(lackOf).find(Boolean);
  if (lack) throw new Error(lack);
  await showOutputs(request, $("sweep").checked ? scalesIn($("scales").value, request) : null, signal, {adopt, reply});
  return "Done.";
}

const adopt = tried => edit(request => {
  $("sweep").checked = !takeStrengths(request, tried);
  $("status").textContent = $("sweep").checked ? "That control is no longer in the request." : "The request has that strength now.";
}, true);

const reply = (asked, content) => edit(request => answer(request, asked, content), true) && $("prompt").focus();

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

$("prompt").oninput = () => edit(request => setTurns(request, {prompt: $("prompt").value}));
$("prompt").onkeydown = event => { if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit(); };
$("system").oninput = () => edit(request => setTurns(request, {system: $("system").value}));
$("chat").oninput = () => edit(request => {
  if (request.messages) lastChat = toJson(request);
  setChat(request, $("chat").checked, lastChat && parse(lastChat));
}, true);
$("new-chat").onclick = () => edit(request => setTurns(request, {earlier: [], prompt: $("prompt").value}), true);
$("undo").onclick = () => beforeAction && put(beforeAction, true);  // a second press undoes the first
for (const [id, key] of Object.entries(NUMBERS)) $(id).oninput = () => edit(request => { request[key] = numberIn($(id)); });
$("sweep").oninput = () => { $("scales-field").hidden = !$("sweep").checked; };
$("add").onclick = () => {
  const request = edit(({controls}) => controls.push(newControl(controls.length ? "valence" : "niwf")), true);
  if (request) $(idOf("method", request.controls.length - 1)).focus();
};

$("form").oninput = ({target: {id, value, checked}}) => { if (!current()) waiting[id] = {value, checked}; };
$("json").oninput = () => {
  untouched = false;
  if (!show(true)) $("json-error").scrollIntoView({block: "nearest"});
};
$("reset").onclick = startOver;
for (const button of document.querySelectorAll("[data-copy]")) {
  const said = make("small", {role: "status"});
  button.after(said);
  button.onclick = async () => {
    const isWhole = edit(request => Object.assign(request, whole(request)), true);
    said.textContent = " " + (isWhole ? await copy($(button.dataset.copy)) : BROKEN);
  };
}

// The tab keeps the request, and never the key.
addEventListener("pagehide", () => {
  if (!untouched) sessionStorage.setItem(SAVED, JSON.stringify([$("json").value, $("sweep").checked, $("scales").value, lastChat, waiting]));
});

startOver();
if (sessionStorage.getItem(SAVED)) {
  [$("json").value, $("sweep").checked, $("scales").value, lastChat, waiting = {}] = JSON.parse(sessionStorage.getItem(SAVED));
  $("json").oninput();
}
connect().catch(showError);
