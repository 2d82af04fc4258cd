// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

export class ApiError extends Error {
  // `status` is 0 unless the server refused the call.
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  get needsKey() {
    return this.status === 401 || this.status === 403;
  }
}

async function call(path, key, options) {
  if (/[^!-~]/.test(key)) throw new ApiError("a key is printable ASCII, without spaces", 401);
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("the server does not answer");
  });
  if (response.ok) return response;
  // A proxy's error is no JSON.
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `HTTP status ${response.status}`, response.status);
}

export async function getJson(path, key) {
  return (await call(path, key, { signal: AbortSignal.timeout(10_000) })).json();
}

// Yields the chunks of a chat completion, and throws unless the stream ends properly.
export async function* streamChat(request, key, signal) {
  const response = await call("v1/chat/completions", key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("the connection was lost");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue;
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
