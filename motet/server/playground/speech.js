// Asks the server for speech, and yields it as it arrives.

import { failure, post } from "./api.js";

/** Yield `{samples}` for each piece of 16-bit audio. Aborting `signal` cancels the generation. */
export async function* speak(fields, signal) {
  const response = await post("v1/audio/speech", { ...fields, response_format: "pcm" }, signal);
  const reader = response.body.getReader();
  let held = []; // the network may cut between the two bytes of a sample
  while (true) {
    const { value, done } = await reader.read().catch(() => {
      throw failure({ code: "broken_off" });
    });
    if (done) return;
    const bytes = new Uint8Array(held.length + value.length);
    bytes.set(held);
    bytes.set(value, held.length);
    held = bytes.slice(bytes.length & ~1);
    if (bytes.length > 1) yield { samples: new Int16Array(bytes.buffer, 0, bytes.length >> 1) };
  }
}
