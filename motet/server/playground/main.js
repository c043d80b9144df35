// Connects to the server, offers what its model supports, and turns the form into a request.

import { call, curl, key } from "./api.js";
import { $, reporting, show } from "./page.js";
import { start, stop } from "./player.js";
import { offerVoices } from "./voices.js";

const NEUTRAL = { language: "auto", speed: 1 };

/** The fields that the user has set. */
function fields() {
  const result = {};
  for (const [name, text] of new FormData($("request"))) {
    const control = $("request").elements[name];
    if (!text || control.validity?.valid === false) continue;
    let value = ["number", "range"].includes(control.type) ? Number(text) : text;
    if (name === "seed") value = BigInt(text);
    if (value !== NEUTRAL[name]) result[name] = value;
  }
  return result;
}

function refresh() {
  show("count", `${[...$("input").value].length.toLocaleString("en")} / 20,000`);
  show("speed-shown", `${Number($("speed").value).toFixed(2)}×`);
  show("curl", curl(fields()));
  show("copy", "Copy as curl");
}

async function offer(model) {
  for (const field of document.querySelectorAll("[data-needs]")) {
    field.hidden = field.control.disabled = !model.supports.includes(field.dataset.needs);
  }
  for (const input of $("sampling").querySelectorAll("input")) {
    input.placeholder = model.defaults[input.name] ?? input.placeholder;
  }
  $("language").replaceChildren(...["auto", ...model.languages].map((name) => new Option(name)));
  await offerVoices(model);
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    await offer(model);
    show("model", model.id);
    $("model").className = "ready";
    $("studio").inert = false;
    $("open-key").hidden = !key.get();
    $("key-dialog").close();
    $("input").focus();
  } catch (error) {
    if (error.status === 401) {
      show("model", "Needs an API key");
      show("key-problem", key.get() ? "The server did not accept that key." : "");
      $("model").className = "";
      $("open-key").hidden = false;
      $("key-dialog").showModal();
    } else {
      show("model", error.message); // most often, the model is still loading
      setTimeout(connect, 2000);
    }
  }
}

$("request").onsubmit = (event) => {
  event.preventDefault();
  reporting("problem", () => start(fields()));
};

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  connect();
};

$("open-key").onclick = () => $("key-dialog").showModal();

$("copy").onclick = () => {
  // `navigator.clipboard` does not exist over plain HTTP, which is how a GPU box is often reached.
  getSelection().selectAllChildren($("curl"));
  if (document.execCommand("copy")) show("copy", "Copied");
};

$("studio").oninput = refresh;
// A browser cannot point at a bad value inside a closed section.
$("sampling").addEventListener("invalid", () => ($("sampling").parentElement.open = true), true);

document.onkeydown = (event) => {
  if (document.querySelector("dialog[open]") || $("studio").inert) return;
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
};

refresh();
connect();
