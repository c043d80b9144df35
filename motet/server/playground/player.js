// The audio card: it streams a request into a track, and shows the waveform and the figures.

import { speak } from "./api.js";
import { $, show } from "./page.js";
import { RATE, Track } from "./track.js";

const BAR = 3; // pixels
const PITCH = 5;

let track = null;
let request = new AbortController();
let frame;

export async function start(fields) {
  stop();
  const { signal } = (request = new AbortController());
  const mine = (track = new Track());
  mine.play(0);
  for (const figure of ["first-audio", "pace", "used-seed"]) show(figure, "–");
  animate();
  const began = performance.now();
  try {
    const { seed, chunks } = await speak(fields, signal);
    show("used-seed", seed);
    for await (const samples of chunks) {
      const elapsed = performance.now() - began;
      if (!mine.length) show("first-audio", `${Math.round(elapsed)} ms`);
      mine.append(samples);
      show("pace", `${(mine.length / RATE / (elapsed / 1000)).toFixed(1)}×`);
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    mine.growing = false;
    animate();
  }
}

export function stop() {
  if (!track?.growing && !track?.playing) return;
  request.abort(); // closing the connection is what cancels the generation
  track.pause();
  animate();
}

function animate() {
  cancelAnimationFrame(frame);
  const busy = track.growing || track.playing;
  show("state", state());
  show("length", track.length ? `${(track.length / RATE).toFixed(1)} s` : "–");
  $("play").ariaLabel = track.playing ? "Pause" : "Play";
  $("play").disabled = $("seek").disabled = !track.length;
  $("download").disabled = !track.length || track.growing;
  if (!busy && document.activeElement === $("stop")) $("speak").focus();
  $("stop").disabled = !busy;
  $("seek").value = (100 * track.position) / (track.length || 1);
  draw();
  if (busy) frame = requestAnimationFrame(animate);
}

function state() {
  if (track.playing) return track.length ? "Playing" : "Waiting for audio…";
  if (request.signal.aborted) return "Stopped";
  if (!track.length) return "No audio";
  return track.position < track.length ? "Paused" : "Finished";
}

function draw() {
  const canvas = $("waveform");
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = getComputedStyle(canvas).color;
  const peaks = track?.peaks ?? [];
  const bars = Math.floor(width / PITCH);
  const loudest = peaks.reduce((a, b) => Math.max(a, b), 0.1);
  const played = track?.length ? (bars * track.position) / track.length : 0;
  for (let bar = 0; bar < bars; bar++) {
    const first = Math.floor((bar * peaks.length) / bars);
    const last = Math.ceil(((bar + 1) * peaks.length) / bars);
    const size = Math.max(BAR, (height * Math.max(...peaks.slice(first, last))) / loudest);
    pen.globalAlpha = bar < played ? 1 : 0.3;
    pen.beginPath();
    pen.roundRect(bar * PITCH, (height - size) / 2, BAR, size, BAR / 2);
    pen.fill();
  }
}

$("stop").onclick = stop;

$("play").onclick = () => {
  if (track.playing) track.pause();
  else track.play(track.position < track.length || track.growing ? track.position : 0);
  animate();
};

$("seek").oninput = () => {
  track.seek(Math.round((track.length * $("seek").value) / 100));
  animate();
};

$("download").onclick = () => {
  const href = URL.createObjectURL(track.wav());
  Object.assign(document.createElement("a"), { href, download: "speech.wav" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

new ResizeObserver(draw).observe($("waveform"));
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
