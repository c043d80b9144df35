// Requests to the server that sent this page. Paths are relative, so a proxy may add a prefix.

export const key = {
  get: () => sessionStorage.getItem("motet-key"),
  set: (value) => sessionStorage.setItem("motet-key", value),
};

/** Fetch with the key. A refusal throws the server's own message, with its `status`. */
export async function call(path, options = {}) {
  const headers = new Headers(options.headers);
  if (key.get()) headers.set("Authorization", `Bearer ${key.get()}`);
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error("The server cannot be reached.", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  if (body?.error?.code === "voice_required") {
    throw new Error("This model speaks only in cloned voices. Choose “New voice” to make one.");
  }
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** JSON in which a BigInt is a number: a seed has more digits than a double holds. */
function toJson(fields) {
  const literal = (value) => (typeof value === "bigint" ? value : JSON.stringify(value));
  const members = Object.entries(fields).map(([name, value]) => `"${name}": ${literal(value)}`);
  return `{${members.join(", ")}}`;
}

export async function speak(fields, signal) {
  const response = await call("v1/audio/speech", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: toJson({ ...fields, response_format: "pcm" }),
    signal,
  });
  return { seed: response.headers.get("X-Seed"), chunks: samplesOf(response.body) };
}

/** 16-bit samples as they arrive. The network may cut between the two bytes of one. */
async function* samplesOf(body) {
  const reader = body.getReader();
  let held = [];
  while (true) {
    const { value, done } = await reader.read().catch((cause) => {
      throw new Error("The stream broke off before its end.", { cause });
    });
    if (done) return;
    const bytes = new Uint8Array(held.length + value.length);
    bytes.set(held);
    bytes.set(value, held.length);
    held = bytes.slice(bytes.length & ~1);
    if (bytes.length > 1) yield new Int16Array(bytes.buffer, 0, bytes.length >> 1);
  }
}

/** The request as a shell command. It names the key's variable, and never holds the key. */
export function curl(fields) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl --fail-with-body ${quote(new URL("v1/audio/speech", location).href)}`,
    ...(key.get() ? ['-H "Authorization: Bearer $MOTET_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quote(toJson(fields))}`,
    "-o speech.mp3",
  ].join(" \\\n  ");
}
