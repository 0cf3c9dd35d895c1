const OUTAGE = "service_unavailable";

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
  const response = await call("v1/models", key);
  return (await response.json()).data;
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
  const usual = { message: `The server answered with status ${response.status}.` };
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
