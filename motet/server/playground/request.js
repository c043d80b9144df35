// The form: it offers what the model supports, and turns what the user has set into a request.

import { $, show } from "./page.js";

const MAX_CHARACTERS = 20_000;
const neutral = { language: "auto", speed: 1 }; // what a request gets without asking

export function offerSettings(model) {
  for (const field of document.querySelectorAll("[data-needs]")) {
    field.hidden = field.control.disabled = !model.supports.includes(field.dataset.needs);
  }
  for (const input of $("sampling").querySelectorAll("input")) {
    input.placeholder = model.defaults[input.name] ?? input.placeholder;
  }
  const chosen = $("language").value;
  const option = (name) => new Option(name, name, false, name === chosen);
  $("language").replaceChildren(...["auto", ...model.languages].map(option));
}

/** Move the slider to the chosen voice's own speed, unless the user has moved it. */
export function followSpeed(speed) {
  if (Number($("speed").value) === neutral.speed) $("speed").value = speed;
  neutral.speed = speed;
}

/** Return the fields that the user has set. Throw if one of them is wrong. */
export function fields() {
  const result = {};
  for (const [name, text] of new FormData($("request"))) {
    const control = $("request").elements[name];
    if (control.validity?.valid === false) {
      throw new Error(`${control.labels[0].textContent.trim()}: ${control.validationMessage}`);
    }
    if (!text.trim()) continue;
    let value = ["number", "range"].includes(control.type) ? Number(text) : text;
    if (name === "seed") value = BigInt(text);
    if (value !== neutral[name]) result[name] = value;
  }
  return result;
}

/** Update the counters, and mark the values that the server would refuse. */
export function validate() {
  const count = [...$("input").value].length;
  const limit = MAX_CHARACTERS.toLocaleString("en");
  show("count", `${count.toLocaleString("en")} / ${limit}`);
  show("speed-shown", `${Number($("speed").value).toFixed(2)}×`);
  let problem = $("input").value.trim() ? "" : "Type something to say.";
  if (count > MAX_CHARACTERS) problem = `Shorten it to ${limit} characters.`;
  $("input").setCustomValidity(problem);
  const seed = $("seed").value.trim() || "0";
  const isSeed = /^-?[0-9]+$/.test(seed) && BigInt.asIntN(64, BigInt(seed)) === BigInt(seed);
  $("seed").setCustomValidity(isSeed ? "" : "Use a whole number of up to 18 digits, or none.");
}

// A browser cannot point at a bad value inside a closed section.
$("sampling").addEventListener("invalid", () => ($("sampling").parentElement.open = true), true);
