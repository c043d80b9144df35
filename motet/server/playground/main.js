// Joins the parts of the page: the connection, the form, the voices and the player.

import { curl, key } from "./api.js";
import { recheckAfter, watch } from "./connection.js";
import { offerModels } from "./models.js";
import { offerNewVoice } from "./new-voice.js";
import { $, reporting, show } from "./page.js";
import { seedOfTake, start, stop } from "./player.js";
import { updatePreview } from "./preview.js";
import { fields, offerSettings, validate } from "./request.js";
import { listVoices, offerVoices } from "./voices.js";

async function offer(model) {
  offerSettings(model);
  offerNewVoice(model, await offerVoices(model));
  show("problem", ""); // it was about the server as it was before
  if ($("studio").inert) {
    $("studio").inert = false;
    $("input").focus();
  }
}

/** Show the form as a curl command. It repeats the last take, until the form is changed. */
function refresh() {
  validate();
  updatePreview(fields);
  show("copy", "Copy as curl");
  $("key-hint").hidden = !key.get();
  try {
    const request = fields();
    const seed = request.seed ?? seedOfTake(request);
    show("curl", curl(seed === undefined ? request : { ...request, seed }));
    $("copy").disabled = false;
  } catch (error) {
    show("curl", error.message);
    $("copy").disabled = true;
  }
}

/** Run a request, and bring the page up to date if its failure shows that it is not. */
function requesting(action) {
  return reporting("problem", async () => {
    try {
      await action();
    } catch (error) {
      recheckAfter(error);
      if (error.code === "voice_not_found") await listVoices();
      throw error;
    }
  });
}

$("request").onsubmit = (event) => {
  event.preventDefault();
  requesting(() => start(fields(), refresh));
};

$("copy").onclick = () => {
  // `navigator.clipboard` does not exist over plain HTTP, which is how a GPU box is often reached.
  getSelection().selectAllChildren($("curl"));
  if (document.execCommand("copy")) show("copy", "Copied");
};

$("studio").oninput = refresh;
$("spoken").ontoggle = () => updatePreview(fields);

document.onkeydown = (event) => {
  if (document.querySelector("dialog[open]") || $("studio").inert) return;
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
};

refresh();
watch((models) => offerModels(models, offer));
