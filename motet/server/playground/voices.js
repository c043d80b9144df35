// The list of voices, and the dialog that makes one from a clip, a description or a preset.

import { call } from "./api.js";
import { $, reporting, show } from "./page.js";

const KINDS = { preset: "Preset", audio_sample: "Cloned", prompt: "Designed", alias: "Alias" };
const RECORDING_SECONDS = 29; // the server takes 30
const INVENTED = { id: "default", type: "invented", speaker_description: "A new speaker each time" };

let voices = [];
let invents = false; // the model can speak with no voice
let recorder = null;

const isStored = (voice) => voice && !["preset", "invented"].includes(voice.type);
const chosen = () => voices.find(({ id }) => id === $("voices").querySelector(":checked")?.value);

export async function offerVoices(model) {
  invents = !["Base", "CustomVoice"].includes(model.task_type);
  await list(model.defaults.voice);
  const presets = voices.filter(({ type }) => type === "preset");
  $("preset").replaceChildren(...presets.map(({ id }) => new Option(id)));
  let source = model.task_type === "VoiceDesign" ? "prompt" : "preset";
  if (model.supports.includes("ref_audio")) source = "audio_sample";
  for (const part of document.querySelectorAll("[data-source]")) {
    part.hidden = part.disabled = part.dataset.source !== source;
  }
}

async function list(choice) {
  ({ voices } = await (await call("v1/audio/voices")).json());
  if (invents && !voices.some(({ id }) => id === "default")) voices.unshift(INVENTED);
  if (!voices.some(({ id }) => id === choice)) choice = voices[0]?.id;
  $("voices").replaceChildren(...voices.map((voice) => row(voice, voice.id === choice)));
  $("voices").dispatchEvent(new Event("input", { bubbles: true }));
}

function row(voice, checked) {
  const label = $("voice-row").content.cloneNode(true);
  Object.assign(label.querySelector("input"), { value: voice.id, checked });
  label.querySelector(".initial").textContent = voice.id[0];
  label.querySelector("strong").textContent = voice.id;
  label.querySelector("small").textContent = voice.speaker_description || KINDS[voice.type];
  return label;
}

async function save() {
  const body = new FormData();
  for (const [name, value] of new FormData($("voice-form"))) if (value) body.set(name, value);
  const name = body.get("name").toLowerCase();
  const taken = voices.some((voice) => voice.id === name && isStored(voice));
  if (taken && !confirm(`Replace the voice “${name}”?`)) return;
  await call("v1/audio/voices", { method: "POST", body });
  await list(name);
  $("voice-dialog").close();
}

async function record() {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const mine = (recorder = new MediaRecorder(stream));
  const limit = setTimeout(() => mine.stop(), RECORDING_SECONDS * 1000);
  mine.ondataavailable = ({ data }) => {
    clearTimeout(limit);
    for (const track of stream.getTracks()) track.stop();
    recorder = null;
    show("record", "Record");
    const picked = new DataTransfer();
    picked.items.add(new File([data], "recording", { type: data.type }));
    $("clip").files = picked.files;
    preview();
  };
  mine.start();
  show("record", "Stop recording");
  if (!$("voice-dialog").open) mine.stop(); // closed while the browser asked for permission
}

function preview() {
  const [clip] = $("clip").files;
  URL.revokeObjectURL($("preview").src);
  $("preview").hidden = !clip;
  if (clip) $("preview").src = URL.createObjectURL(clip);
}

/** Run a button's action with the button off, so that a double click does it once. */
async function once(button, action) {
  $(button).disabled = true;
  await reporting("voice-problem", action);
  $(button).disabled = false;
  $(button).focus();
}

$("voices").oninput = () => ($("delete-voice").hidden = !isStored(chosen()));

$("delete-voice").onclick = () =>
  reporting("problem", async () => {
    const { id } = chosen();
    if (!confirm(`Delete the voice “${id}”?`)) return;
    await call(`v1/audio/voices/${encodeURIComponent(id)}`, { method: "DELETE" });
    await list();
  });

$("new-voice").onclick = () => {
  $("voice-form").reset();
  show("voice-problem", "");
  preview();
  $("voice-dialog").showModal();
};

$("voice-form").onsubmit = (event) => {
  event.preventDefault();
  once("save-voice", save);
};

$("voice-dialog").onclose = () => {
  recorder?.stop();
  $("preview").pause();
};

$("cancel-voice").onclick = () => $("voice-dialog").close();
$("record").onclick = () => (recorder ? recorder.stop() : once("record", record));
$("clip").onchange = preview;

if (!navigator.mediaDevices) {
  $("record").hidden = true;
  $("clip-hint").append(" To record one here, open this page over HTTPS or on localhost.");
}
