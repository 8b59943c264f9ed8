// Calls the server. Every failure leaves as an Error whose message is written for the user.

const keyInput = document.getElementById("key");

export const currentKey = () => keyInput.value.trim();

/** Relative to the page, so that it holds behind a proxy's path prefix. */
export const baseUrl = new URL("v1", document.baseURI).href;

/** The reply to `{ path, body }`, which is a GET if it has no body. */
export async function fetchJson(request, signal) {
  const response = await send(request, signal);
  return response.json().catch(failure("The server's reply was cut short, or isn't JSON."));
}

/** The chunks of a streamed reply, as they arrive. */
export async function* fetchChunks(request, signal) {
  const brokeOff = "The connection broke off before the reply was finished.";
  const response = await send(request, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failure(brokeOff));
    if (done) throw new Error(brokeOff);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function send({ path, body }, signal) {
  const key = currentKey();
  if (/[^ -~]/.test(key)) throw new Error("An API key has only ASCII characters.");
  const response = await fetch(baseUrl + path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(key && { Authorization: `Bearer ${key}` }),
    },
    body: JSON.stringify(body),
    signal,
  }).catch(failure("The server can't be reached. Is it still running?"));
  if (response.ok) return response;
  throw new Error(`${await reason(response, key)} (HTTP ${response.status})`);
}

async function reason(response, key) {
  if (response.status === 401) {
    return key ? "The server doesn't know this API key." : "This server needs an API key.";
  }
  // A proxy's error page is not in the server's format.
  const reply = await response.json().catch(() => null);
  return reply?.error?.message ?? (response.statusText || "The request failed.");
}

const failure = (message) => (cause) => {
  throw new Error(message, { cause });
};
