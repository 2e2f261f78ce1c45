// Calls to the server. A failure has the reply's `status`, or none if the server was not reached.

import {ofTab} from "./store.js";

const ROOT = new URL("..", import.meta.url);  // keeps --api-prefix
let apiKey = ofTab.get("key") ?? "";
export let needsKey = false;  // calls in the background then rest, or they would fill the server's log

function failure(error, status) {
  const message = error?.message ?? `The server, or a proxy before it, answered with HTTP ${status}.`;
  return Object.assign(new Error(message), {status, type: error?.type, contextTokens: error?.n_ctx});
}

export async function call(route, {body, signal, key = apiKey} = {}) {
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));  // a header holds bytes, and ours are UTF-8
  const response = await fetch(new URL(route, ROOT), {
    method: body ? "POST" : "GET",
    headers: {"Content-Type": "application/json", ...key && {Authorization: `Bearer ${keyBytes}`}},
    body: JSON.stringify(body), signal, cache: "no-store",
  });
  if (key === apiKey) needsKey = response.status === 401;
  if (response.ok) return response;
  throw failure((await response.json().catch(() => null))?.error, response.status);
}

export const json = async (route, options) => (await call(route, options)).json();

export async function useKey(key) {
  await call("props", {key});
  apiKey = key;
  needsKey = false;
  ofTab.set("key", key);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part, unfinished = ""; !(part = await reader.read()).done;) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw failure(event.error, event.error.code);
      yield event;
    }
  }
  throw new Error("The stream ended early.");
}
