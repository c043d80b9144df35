// The audio card: it streams a request into a track, and shows the waveform and the figures.

import { toJson } from "./api.js";
import { $, show } from "./page.js";
import { speak } from "./speech.js";
import { RATE, Track, allowSound } from "./track.js";
import { Transcript } from "./transcript.js";
import { drawWaveform } from "./waveform.js";

const RETRY_MS = 100;
const RETRY_FOR_MS = 3000;

// A take is one request and its audio. A new take replaces the one on the card only with its
// first sound, so a request that is refused loses nothing.
let shown = null;
let pending = null;
let stopped = false; // by the user, who has not played it since
let cancelledAt = -Infinity;
let frame;

/** Speak `fields`. `onShown` is called when the new take replaces the old one. */
export async function start(fields, onShown) {
  stop();
  allowSound();
  const seed = fields.seed ?? crypto.getRandomValues(new Uint32Array(1))[0];
  const take = {
    fields,
    seed,
    track: new Track(),
    transcript: new Transcript(fields.input),
    request: new AbortController(),
    ending: null, // then "complete", "cut" or "broken"
  };
  pending = take;
  animate();
  try {
    await receiveWithRetries(take, onShown);
    if (shown !== take) throw new Error("There is nothing to say in this text.");
  } catch (error) {
    if (take.request.signal.aborted) return;
    take.ending = "broken";
    throw error;
  } finally {
    if (pending === take) pending = null;
    take.track.growing = false;
    animate();
  }
}

export function stop() {
  const running = pending ?? (shown?.track.growing ? shown : null);
  if (running) {
    running.ending = "cut";
    running.request.abort();
    cancelledAt = performance.now();
  }
  if (running === shown || shown?.track.playing) stopped = true;
  shown?.track.pause();
  pending = null;
  animate();
}

/** Return the seed of the take on the card, if it was made from these fields. */
export function seedOfTake(fields) {
  return shown && toJson(shown.fields) === toJson(fields) ? shown.seed : undefined;
}

/** A small server may still be full of the take that has just been cancelled. */
async function receiveWithRetries(take, onShown) {
  while (true) {
    try {
      return await receive(take, onShown);
    } catch (error) {
      const justCancelled = performance.now() - cancelledAt < RETRY_FOR_MS;
      if (error.code !== "overloaded" || !justCancelled || take.track.length) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

async function receive(take, onShown) {
  const { fields, seed, track, transcript, request } = take;
  const began = performance.now();
  const events = speak({ ...fields, seed }, request.signal);
  for await (const { samples, timestamps, finishReason } of events) {
    request.signal.throwIfAborted();
    if (timestamps) transcript.add(timestamps);
    if (finishReason) take.ending = finishReason === "stop" ? "complete" : "cut";
    if (!samples?.length) continue;
    const elapsed = performance.now() - began;
    if (pending === take && samples.some(Boolean)) {
      replaceShown(take, elapsed);
      onShown();
    }
    track.append(samples);
    if (shown === take) show("pace", `${(track.length / RATE / (elapsed / 1000)).toFixed(1)}×`);
  }
}

function replaceShown(take, elapsed) {
  shown?.track.pause();
  [shown, pending, stopped] = [take, null, false];
  show("first-audio", `${Math.round(elapsed)} ms`);
  show("used-seed", `${take.seed}`);
  take.track.play(0);
}

function animate() {
  cancelAnimationFrame(frame);
  const track = shown?.track;
  const busy = pending || track?.growing || track?.playing;
  show("state", state());
  if (!busy && document.activeElement === $("stop")) $("speak").focus();
  $("stop").disabled = !busy;
  if (track) {
    show("length", `${(track.length / RATE).toFixed(1)} s`);
    $("play").ariaLabel = track.playing ? "Pause" : "Play";
    $("play").disabled = $("seek").disabled = false;
    $("download").disabled = track.growing;
    $("seek").value = (100 * track.position) / (track.length || 1);
    const underWay = track.position > 0 && track.position < track.length;
    shown.transcript.show($("transcript"), underWay ? track.position / RATE : null);
  }
  draw();
  if (busy) frame = requestAnimationFrame(animate);
}

function state() {
  if (pending) return "Waiting for audio…";
  if (!shown) return "Nothing spoken yet";
  const { track, ending } = shown;
  const atEnd = track.position >= track.length;
  if (ending === "broken") return "Broken off";
  if (track.playing) return atEnd ? "Waiting for audio…" : "Playing";
  if (stopped) return "Stopped";
  if (!atEnd || track.growing) return "Paused";
  return ending === "complete" ? "Finished" : "Finished (cut short)";
}

function draw() {
  drawWaveform($("waveform"), shown?.track);
}

$("stop").onclick = stop;

$("play").onclick = () => {
  const { track } = shown;
  stopped = false;
  if (track.playing) track.pause();
  else track.play(track.position < track.length || track.growing ? track.position : 0);
  animate();
};

$("seek").oninput = () => {
  shown.track.seek(Math.round((shown.track.length * $("seek").value) / 100));
  animate();
};

$("download").onclick = () => {
  const href = URL.createObjectURL(shown.track.wav());
  const download = shown.ending === "complete" ? "speech.wav" : "speech-incomplete.wav";
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

new ResizeObserver(draw).observe($("waveform"));
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
