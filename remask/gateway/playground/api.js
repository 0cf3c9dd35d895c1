const OUTAGE = "service_unavailable";
const PATIENCE_MS = 10000; // for what the server answers at once
const STATUSES = {
  413: "The request is too large",
  429: "The server has too many requests. Try again shortly",
  504: "The server took too long to answer",
};

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** The server is down or restarting, and the request itself may be fine. */
  get isOutage() {
    return this.code === OUTAGE;
  }
}

function refusal({ message, code }, status) {
  if (code !== OUTAGE && status !== 502 && status !== 503) return new ApiError(message, status, code);
  return new ApiError("The model is not available. It may be starting or restarting.", status, OUTAGE);
}

export async function listModels(key) {
  return (await ask("v1/models", key)).data;
}

/** Gives null if the server can't. */
export function renderMarkdown(text, key) {
  return ask("markdown", key, { method: "PUT", body: JSON.stringify(text) }).catch(() => null);
}

/** Whether a chat leaves room for an answer. */
export function fitsContext(chat, key) {
  return ask("tokenize", key, { method: "POST", body: JSON.stringify(chat) }).then(
    ({ count, max_model_len: context }) => count < context,
    (error) => !isTooLong(error.code),
  );
}

async function ask(path, key, options = {}) {
  const work = new AbortController();
  const timer = setTimeout(() => work.abort(), PATIENCE_MS);
  try {
    return await (await call(path, key, { ...options, signal: work.signal })).json();
  } catch (error) {
    throw work.signal.aborted ? new ApiError("The server doesn't answer.", 0, OUTAGE) : error;
  } finally {
    clearTimeout(timer);
  }
}

/** Yields the chunks of a diffusing stream. */
export async function* diffuse(path, body, key, signal) {
  const streamed = { stream: true, diffusing: true, stream_options: { include_usage: true } };
  const response = await call(path, key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, ...streamed }),
    signal,
  });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw refusal(chunk.error);
    yield chunk;
  }
  throw new ApiError("The connection was lost before the answer ended.", 0, OUTAGE);
}

async function call(path, key, options = {}) {
  if (/[^ -\xff]/.test(key)) throw new ApiError("The API key has a character that can't be sent.");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server can't be reached.", 0, OUTAGE);
  });
  if (response.ok) return response;
  if (response.status === 401 && !key) throw new ApiError("This server needs an API key.", 401);
  const body = await response.json().catch(() => null); // a proxy's may be a web page
  const usual = { message: `${STATUSES[response.status] ?? "The server failed"} (status ${response.status}).` };
  throw refusal({ ...usual, ...body?.error }, response.status);
}

/** Ends early if the connection does. */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

// A chat's images can exceed the limit on a body before they fill the context.
export const isTooLong = (code) => ["context_length_exceeded", "request_too_large"].includes(code);
