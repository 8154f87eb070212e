// The page's HTTP client. Its errors carry messages that tell the user what to do.
import {$} from "./dom.js";

const WRONG_KEY = "The server did not accept that API key. Enter the value of its TILTLM_API_KEY.";
const UNREACHABLE = "The server does not answer. Check that `tiltlm serve` is running, and try again.";

export const routeOf = request => request.messages ? "v1/chat/completions" : "v1/completions";

export let assets = {corpora: [], heads: [], lexicons: [], vectors: [], presets: [], defaults: {request: {}}};  // until the server has answered

export const usesPreset = request => assets.presets.some(({name}) => name === request.model);

export const loadAssets = async () => { assets = await (await fetchApi("v1/assets")).json(); };

export const sendRequest = (request, signal) => fetchApi(routeOf(request), {method: "POST", body: JSON.stringify(request), signal});

export async function* readChoices(response) {
  if (response.headers.get("content-type") === "application/json") return yield* (await response.json()).choices;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let part; !(part = await reader.read().catch(throwUnreachable)).done;) {
    const events = (buffer + part.value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const content = JSON.parse(data);
      if (content.error) throw new Error(content.error.message);
      yield* content.choices;
    }
  }
  throw new Error(UNREACHABLE);
}

async function fetchApi(path, options = {}) {
  const key = $("key").value.trim(), headers = {"content-type": "application/json"};
  if (key) headers.authorization = "Bearer " + String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, {...options, headers}).catch(throwUnreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-form").hidden = false;
    throw new Error(key ? WRONG_KEY : "This server needs an API key. Enter it at the top of the page.");
  }
  const body = await response.json().catch(() => null);  // a proxy's error page may not be JSON
  throw new Error(body?.error?.message ?? `${UNREACHABLE} (Status ${response.status}.)`);
}

function throwUnreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}
