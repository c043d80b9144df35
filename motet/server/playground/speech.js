// Asks the server for speech, and yields it as it arrives.

import { failure, post } from "./api.js";

const DELIVERY = { response_format: "pcm", stream_format: "sse", word_timestamps: true };

/**
 * Yield `{samples}` for each piece of 16-bit audio, `{timestamps}` for each run of timed words,
 * and last `{finishReason}`. Aborting `signal` cancels the generation.
 */
export async function* speak(fields, signal) {
  const response = await post("v1/audio/speech", { ...fields, ...DELIVERY }, signal);
  for await (const event of serverSentEvents(response.body)) {
    if (event.type === "speech.audio.delta") yield { samples: decode(event.audio) };
    if (event.type === "speech.audio.timestamps") yield { timestamps: event.timestamps };
    if (event.type === "speech.audio.error") throw failure(event.error);
    if (event.type === "speech.audio.done") return yield { finishReason: event.finish_reason };
  }
  throw failure({ code: "broken_off" });
}

/** Yield events until the connection ends, for whatever reason. */
async function* serverSentEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

function decode(base64) {
  return new Int16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
}
