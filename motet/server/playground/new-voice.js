// The dialog that makes a voice from a clip, a description or a preset.

import { call } from "./api.js";
import { chooseModelThatClones } from "./models.js";
import { $, reporting, show } from "./page.js";
import { listVoices } from "./voices.js";

const RECORDING_SECONDS = 29; // the server takes 30
const MAX_CLIP_MIB = 10;
const SAVING_MS = 180_000; // the dialog cannot be closed meanwhile, so a save must end
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser’s site settings.",
  NotFoundError: "No microphone was found.",
};

let recorder = null;
let saving = false;

export function offerNewVoice(model, voices) {
  const presets = voices.filter(({ type }) => type === "preset");
  $("preset").replaceChildren(...presets.map(({ id }) => new Option(id)));
  let source = model.task_type === "VoiceDesign" ? "prompt" : "preset";
  if (model.supports.includes("ref_audio")) source = "audio_sample";
  for (const part of document.querySelectorAll("[data-source]")) {
    part.hidden = part.disabled = part.dataset.source !== source;
  }
}

async function save() {
  const body = new FormData($("voice-form"));
  if (body.get("prompt")?.trim() === "") throw new Error("Describe how the voice sounds.");
  if (body.get("audio_sample")?.size > MAX_CLIP_MIB * 2 ** 20) {
    throw new Error(`The clip is larger than ${MAX_CLIP_MIB} MiB. Use a shorter or smaller file.`);
  }
  setSaving(true);
  const voice = await store(body).finally(() => setSaving(false));
  if (!voice) return;
  $("voice-dialog").close();
  show("problem", ""); // it may have asked for a voice
  await reporting("voices-problem", async () => {
    if (voice.type === "audio_sample") await chooseModelThatClones(); // a description can become one
    await listVoices(voice.id);
  });
}

/** Only the server knows whether a name is taken: the list lacks voices of other models. */
async function store(body) {
  try {
    const signal = AbortSignal.timeout(SAVING_MS);
    return await (await call("v1/audio/voices", { method: "POST", body, signal })).json();
  } catch (error) {
    if (error.code !== "voice_exists") throw error;
    if (!confirm(`Replace the voice “${body.get("name")}”? The stored one will be lost.`)) return;
    body.set("replace", "true");
    return store(body);
  }
}

/** A request that has been sent cannot be taken back, so nothing offers to cancel it. */
function setSaving(value) {
  saving = $("cancel-voice").disabled = value;
  show("save-voice", saving ? "Saving…" : "Save voice");
}

async function record() {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(({ name }) => {
    const problem = MICROPHONE_PROBLEMS[name] ?? "The microphone cannot be used.";
    throw new Error(`${problem} You can also choose a file.`);
  });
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

$("voice-dialog").oncancel = (event) => {
  if (saving) event.preventDefault();
};

$("voice-dialog").onclose = () => {
  if (saving) return $("voice-dialog").showModal(); // browsers let a second Esc through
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
