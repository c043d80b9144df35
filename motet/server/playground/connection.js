// Keeps the header true to the server, which may restart at any time with another model or key.

import { call, key } from "./api.js";
import { $, show } from "./page.js";

const CHECK_MS = 3000;
const PATIENCE_MS = 15_000;

let onModels;
let offered = null; // the models that the page is set up for, as JSON; null while not connected
let askingForKey = false;
let timer;
let latest = 0; // answers to earlier checks are out of date

/** Check the server now and regularly. `handler` gets the models after each (re)connection. */
export function watch(handler) {
  onModels = handler;
  check();
}

/** Take note of a request's failure, which may mean that the server has changed. */
export function recheckAfter(error) {
  if (error.code === "invalid_api_key") askingForKey = false; // ask again, even if dismissed
  check();
}

async function check() {
  clearTimeout(timer);
  const mine = ++latest;
  try {
    const response = await call("v1/models", { signal: AbortSignal.timeout(PATIENCE_MS) });
    const { data } = await response.json();
    const models = data.map(({ created, ...model }) => model); // replicas differ in `created`
    if (mine !== latest) return;
    showStatus(models.length > 1 ? `${models.length} models` : models[0].id, "ready");
    if (offered !== JSON.stringify(models)) await onModels(models);
    offered = JSON.stringify(models);
  } catch (error) {
    if (mine !== latest) return;
    offered = null;
    if (error.code === "invalid_api_key") askForKey();
    else showStatus(error.message, ""); // most often, the model is still loading
  }
  if (mine === latest) timer = setTimeout(check, CHECK_MS);
}

function showStatus(text, className) {
  show("model", text);
  $("model").className = className;
  $("open-key").hidden = !key.get();
  show("key-problem", "");
  if (askingForKey) $("key-dialog").close();
  askingForKey = false;
}

function askForKey() {
  show("model", "Needs an API key");
  $("model").className = "";
  $("open-key").hidden = false;
  show("key-problem", key.get() ? "The server did not accept that key." : "");
  if (!askingForKey) $("key-dialog").showModal();
  askingForKey = true;
}

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  show("key-problem", "");
  offered = null;
  askingForKey = true; // the dialog stays open until the server has answered
  check();
};

$("open-key").onclick = () => $("key-dialog").showModal();
