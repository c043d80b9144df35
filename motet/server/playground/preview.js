// Shows what the model will be given: the text without its markup, cut into segments.

import { post } from "./api.js";
import { $, show } from "./page.js";

const TYPING_MS = 250;

let timer;
let request = new AbortController();

/** While the section is open, bring it up to date shortly. `fields` returns the request. */
export function updatePreview(fields) {
  clearTimeout(timer);
  request.abort();
  if (!$("spoken").open) return;
  request = new AbortController();
  timer = setTimeout(load, TYPING_MS, fields, request.signal);
}

async function load(fields, signal) {
  try {
    const { segments } = await (await post("v1/audio/speech/preview", fields(), signal)).json();
    $("segments").replaceChildren(...segments.map(row));
    show("spoken-note", segments.length ? "" : "There is nothing to say in this text.");
  } catch (error) {
    if (signal.aborted) return;
    $("segments").replaceChildren();
    show("spoken-note", error.message);
  }
}

function row({ text, pause_after }) {
  const item = $("segment-row").content.cloneNode(true);
  item.querySelector("bdi").textContent = text;
  item.querySelector(".hint").textContent = pause_after ? `${+pause_after.toFixed(2)} s pause` : "";
  return item;
}
