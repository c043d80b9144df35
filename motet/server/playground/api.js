// Requests to the server that sent this page. Paths are relative, so a proxy may add a prefix.

export const key = {
  get: () => sessionStorage.getItem("motet-key"),
  set: (value) => sessionStorage.setItem("motet-key", value),
};

// The API's messages are for programmers. These tell a user of this page what to do.
const MESSAGES = {
  voice_required: "This model speaks only in cloned voices. Choose “New voice” to make one.",
  invalid_api_key: "The server needs an API key. Choose “Key” to enter it.",
  unreachable: "The server cannot be reached.",
  broken_off: "The stream broke off before its end.",
};

/** Build an error that has one of the API's codes, or one of those in MESSAGES. */
export function failure({ code, message }) {
  return Object.assign(new Error(MESSAGES[code] ?? message), { code });
}

/** Fetch with the key. A refusal throws a `failure`. */
export async function call(path, options = {}) {
  const headers = new Headers(options.headers);
  // A header is a string of bytes, and the server compares the key as UTF-8.
  const bytes = new TextEncoder().encode(key.get() ?? "");
  if (bytes.length) headers.set("Authorization", `Bearer ${String.fromCharCode(...bytes)}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw failure({ code: "unreachable" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw failure(body?.error ?? { message: `The server answered ${response.status}.` });
}

export function post(path, fields, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: toJson(fields), signal });
}

/** Write JSON in which a BigInt is a number: a seed can have more digits than a double holds. */
export function toJson(fields) {
  const literal = (value) => (typeof value === "bigint" ? value : JSON.stringify(value));
  const members = Object.entries(fields).map(([name, value]) => `"${name}": ${literal(value)}`);
  return `{${members.join(", ")}}`;
}

/** Write a request as a shell command. It names the key's variable, and never holds the key. */
export function curl(fields) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const variable = "${MOTET_API_KEY:?set it to your API key}"; // unset, the shell stops and says so
  return [
    `curl --fail-with-body ${quote(new URL("v1/audio/speech", location).href)}`,
    ...(key.get() ? [`-H "Authorization: Bearer ${variable}"`] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quote(toJson(fields))}`,
    "-o speech.mp3",
  ].join(" \\\n  ");
}
