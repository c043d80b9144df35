// The choice between the server's models. With only one, the page shows no choice and names none.

import { $, reporting } from "./page.js";

let models = [];
let onChoice;

const chosen = () => models.find(({ id }) => id === $("checkpoint").value);
const clones = (model) => model.supports.includes("ref_audio");

/** Offer these models. `handler` gets the chosen one, now and after each change. */
export async function offerModels(offered, handler) {
  const before = $("checkpoint").value;
  [models, onChoice] = [offered, handler];
  $("checkpoint").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === before)));
  $("checkpoint-field").hidden = $("checkpoint").disabled = models.length === 1;
  await onChoice(chosen());
}

export async function chooseModelThatClones() {
  if (clones(chosen()) || !models.some(clones)) return;
  $("checkpoint").value = models.find(clones).id;
  await onChoice(chosen());
}

$("checkpoint").onchange = () => reporting("voices-problem", () => onChoice(chosen()));
