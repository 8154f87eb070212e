// Ties the form to the request in the JSON box, and runs it.
import {loadAssets} from "./api.js";
import {idOf, newControl, showCards} from "./cards.js";
import {$, copy, make, numberIn} from "./dom.js";
import {lackOf} from "./methods.js";
import {showOutputs} from "./outputs.js";
import {batch, curl, python} from "./recipes.js";
import {first, newSeed, parse, scalesIn, setChat, setTurns, turnsOf, usualTopK, whole} from "./request.js";

const NUMBERS = {"tokens": "max_tokens", "temperature": "temperature", "top-k": "top_k", "seed": "seed"};
const SAVED = "tiltlm " + location.pathname;
let assets = null, running = null, untouched = true;

const showError = error => { if (error.name !== "AbortError") $("error").textContent = error.message; };

// A change touches only its own keys, so edits by hand are kept. A box that cannot be read is left as it is.
function edit(change, redraw = false) {
  untouched = false;
  try {
    const request = parse($("json").value), topK = usualTopK(request);
    change(request);
    if (request.top_k === topK) request.top_k = usualTopK(request);
    $("json").value = JSON.stringify(request, null, 2);
    return show(redraw);
  } catch (error) {
    showError(error);
  }
}

function show(redraw) {
  const request = parse($("json").value), focused = document.activeElement.id;
  $("error").textContent = "";
  if (redraw) showForm(request);
  if (focused) $(focused)?.focus();
  $("curl").value = curl(request, !$("key-form").hidden);
  if (assets) [$("python").value, $("batch").value] = [python, batch].map(write => write(request, assets));
  return request;
}

function showForm(request) {
  const {system, earlier, prompt} = turnsOf(request), isChat = Boolean(request.messages);
  $("chat-row").hidden = !(isChat || assets?.chat);
  $("system-field").hidden = $("new-chat").hidden = !($("chat").checked = isChat);
  [$("system").value, $("prompt").value] = [system, prompt];
  $("turns").replaceChildren(...earlier.map(turn => make("li", {}, make("small", {}, turn.role + ": "), turn.content)));
  for (const [id, key] of Object.entries(NUMBERS)) $(id).value = request[key] ?? "";
  $("scales-field").hidden = !$("sweep").checked;
  showCards(request.controls, assets, edit);
}

function startOver() {
  $("json").value = JSON.stringify(first(assets?.chat), null, 2);
  show(true);
}

async function connect() {
  assets = await loadAssets();
  $("model").textContent = assets.model;
  if (untouched) startOver();
  else show(true);
}

// The buttons are never disabled, since a disabled one loses the keyboard's focus.
function setRunning(controller, status) {
  running = controller;
  $("stop").ariaDisabled = !controller;
  $("run").ariaDisabled = $("again").ariaDisabled = Boolean(controller);
  $("status").textContent = status;
}

async function generate(withNewSeed, signal) {
  if (!assets) await connect();
  const request = edit(own => Object.assign(own, whole(own), withNewSeed && {seed: newSeed()}), true);
  if (!request) return "";
  const lack = request.controls.map(control => lackOf(assets, control)).find(Boolean);
  if (lack) throw new Error(lack);
  await showOutputs(request, $("sweep").checked ? scalesIn($("scales").value, request) : null, signal, {adopt, reply});
  return "Done.";
}

function adopt({controls}) {
  $("sweep").checked = false;
  if (edit(request => Object.assign(request, {controls}), true)) $("status").textContent = "The request has that strength now.";
}

function reply({messages}, content) {
  const answered = request => Object.assign(request, {
    prompt: undefined, messages: [...messages, {role: "assistant", content}, {role: "user", content: ""}],
  });
  if (edit(answered, true)) $("prompt").focus();
}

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
$("chat").oninput = () => edit(request => setChat(request, $("chat").checked), true);
$("new-chat").onclick = () => edit(request => setTurns(request, {earlier: []}), true);
for (const [id, key] of Object.entries(NUMBERS)) $(id).oninput = () => edit(request => { request[key] = numberIn($(id)); });
$("sweep").oninput = () => { $("scales-field").hidden = !$("sweep").checked; };
$("add").onclick = () => {
  const request = edit(({controls}) => controls.push(newControl(controls.length ? "valence" : "niwf", assets)), true);
  if (request) $(idOf("method", request.controls.length - 1)).focus();
};

// While it is being typed, the JSON is often broken, and that is not worth a message yet.
$("json").oninput = () => {
  untouched = false;
  try { show(true); } catch {}
};
$("json").onchange = () => { try { show(false); } catch (error) { showError(error); } };
$("reset").onclick = startOver;
for (const button of document.querySelectorAll("[data-copy]")) {
  const said = make("small", {role: "status"});
  button.after(said);
  button.onclick = async () => {
    const isWhole = edit(request => Object.assign(request, whole(request)), true);
    said.textContent = isWhole ? " " + await copy($(button.dataset.copy)) : " The JSON must be mended first.";
  };
}

// The tab keeps the request, and never the key.
addEventListener("pagehide", () => {
  if (!untouched) sessionStorage.setItem(SAVED, JSON.stringify([$("json").value, $("sweep").checked, $("scales").value]));
});

startOver();
if (sessionStorage.getItem(SAVED)) {
  [$("json").value, $("sweep").checked, $("scales").value] = JSON.parse(sessionStorage.getItem(SAVED));
  $("json").oninput();
}
connect().catch(showError);
