// The list of voices: choosing one, and deleting one.

import { call } from "./api.js";
import { $, reporting, show } from "./page.js";
import { followSpeed } from "./request.js";

const KINDS = { preset: "Preset", audio_sample: "Cloned", prompt: "Designed", alias: "Alias" };
const INVENTED = { id: "default", type: "invented", speaker_description: "A new speaker each time" };

let model;
let voices = [];

const isStored = (voice) => voice && !["preset", "invented"].includes(voice.type);
const chosen = () => voices.find(({ id }) => id === $("voices").querySelector(":checked")?.value);

/** List the voices of a model, and return them. */
export async function offerVoices(offered) {
  model = offered;
  show("voices-problem", "");
  await listVoices();
  return voices;
}

/** Fetch the list again. It selects `choice`, else the voice that was chosen, else the default. */
export async function listVoices(choice) {
  const asked = model;
  const query = $("checkpoint").disabled ? "" : `?model=${encodeURIComponent(model.id)}`;
  const listed = (await (await call(`v1/audio/voices${query}`)).json()).voices;
  if (asked !== model) return; // another model has been chosen meanwhile
  const has = (name) => listed.some(({ id }) => id === name);
  const invents = !["Base", "CustomVoice"].includes(model.task_type); // it can speak with no voice
  if (invents && !has("default")) listed.unshift(INVENTED);
  choice = [choice, chosen()?.id, model.defaults.voice].find(has) ?? listed[0]?.id;
  voices = listed;
  $("voices").replaceChildren(...voices.map((voice) => row(voice, voice.id === choice)));
  const selected = $("voices").querySelector(".voice:has(:checked)");
  if (selected) $("voices").scrollTop = selected.offsetTop - $("voices").clientHeight / 2;
  $("voices").dispatchEvent(new Event("input", { bubbles: true }));
}

function row(voice, checked) {
  const label = $("voice-row").content.cloneNode(true);
  Object.assign(label.querySelector("input"), { value: voice.id, checked });
  label.querySelector(".initial").textContent = [...voice.id][0];
  label.querySelector("strong").textContent = voice.id;
  label.querySelector("small").textContent = voice.speaker_description || KINDS[voice.type];
  return label;
}

async function deleteChosen() {
  const { id } = chosen();
  if (!confirm(`Delete the voice “${id}”?`)) return;
  await call(`v1/audio/voices/${encodeURIComponent(id)}`, { method: "DELETE" }).catch((error) => {
    if (error.code !== "voice_not_found") throw error; // somebody else has deleted it already
  });
  await listVoices();
  if ($("delete-voice").hidden) $("new-voice").focus();
}

$("voices").oninput = () => {
  const voice = chosen();
  $("delete-voice").hidden = !isStored(voice);
  followSpeed(+(voice?.speed ?? 1).toFixed(2));
  const designs = model.task_type === "VoiceDesign";
  const describes = designs && !isStored(voice); // the instructions are all that the model gets
  $("instructions").placeholder = describes ? "An older man with a low voice" : "Warm and unhurried";
  const hint = describes ? "Describe the speaker." : "Added to the voice’s description.";
  show("instructions-hint", designs ? hint : "");
};

$("delete-voice").onclick = () => reporting("voices-problem", deleteChosen);
