// Asks the model, and writes its answer into the turn as it arrives. A turn's `state` is one of:
// answering, done, stopped, interrupted (its tab went away), or failed, with a `problem`.

import {newId} from "./chats.js";
import {askForKey} from "./key.js";
import {call, events, json} from "./server.js";
import {count} from "./units.js";

const HEARTBEAT_MS = 1000, SILENCE_MS = 5000;  // a tab that crashes cannot say that it has stopped
const SHARE_KEPT = 0.5;  // of the context, after old turns are dropped: the answer and the next turns need room

const running = new Map();  // turn id -> how to end it, in this tab
const stops = new BroadcastChannel("manyslot:stop");

export const isAnswering = turn =>
  turn.state === "answering" && (running.has(turn.id) || Date.now() - turn.heardAt < SILENCE_MS);

export const stopInThisTab = turn => running.get(turn.id)?.("stopped");

export function stop(turn) {
  stopInThisTab(turn);
  stops.postMessage(turn.id);
}

stops.onmessage = ({data: id}) => stopInThisTab({id});
addEventListener("pagehide", () => running.forEach(end => end("interrupted")));

export const hasBegun = turn => Boolean(turn.answer || turn.thought);
export const isTooLong = turn => turn.problem?.kind === "too-long";

// Templates want roles to alternate, so a question that got no answer is joined to the next.
function messages(system, earlier, question) {
  const list = system ? [{role: "system", content: system}] : [];
  let unanswered = [];
  for (const turn of earlier.filter(turn => !isTooLong(turn))) {
    unanswered.push(turn.question);
    if (!turn.answer) continue;
    list.push({role: "user", content: unanswered.join("\n\n")}, {role: "assistant", content: turn.answer});
    unanswered = [];
  }
  return [...list, {role: "user", content: [...unanswered, question].join("\n\n")}];
}

async function countTokens(list, signal) {
  return (await json("v1/chat/completions/input_tokens", {body: {messages: list}, signal})).input_tokens;
}

// The index of the first turn to keep, by bisection. At least one turn goes.
async function firstThatFits(system, earlier, question, mostTokens, signal) {
  let low = 1, high = earlier.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (await countTokens(messages(system, earlier.slice(middle), question), signal) <= mostTokens) high = middle;
    else low = middle + 1;
  }
  return low;
}

async function explain(error, turn, system, signal) {
  if (error.type === "exceed_context_size_error") {
    const {contextTokens} = error, context = count(contextTokens, "token");
    const alone = await countTokens(messages(system, [], turn.question), signal).catch(() => 0);
    if (alone < contextTokens) {
      const text = `The chat is full: the context holds ${context}. Start a new chat, or drop old turns.`;
      return {kind: "full", text, contextTokens};
    }
    const size = `${system ? "with the system prompt, " : ""}it has ${count(alone, "token")}`;
    return {kind: "too-long", text: `This message is too long: ${size}, and the context holds ${context}.`};
  }
  if (error.status === 413) return {kind: "too-long", text: "This message is too long for the server to take."};
  if (error.status === 401) return {text: "The server needs an API key."};
  if (error.message.startsWith("The queue is full")) {
    return {text: "The server is busy, and its queue is full. Try again in a moment."};
  }
  if (error.message === "Loading model") return {text: "The server is still loading the model. Try again in a moment."};
  if (error.status) return {text: error.message};
  if (hasBegun(turn)) return {text: "The connection to the server broke before the answer ended."};
  return {text: "The server cannot be reached. Check that it is running, and that you are online."};
}

async function hasFilledContext({cache_n, prompt_n, predicted_n}, signal) {
  const props = await json("props", {signal}).catch(() => null);
  return cache_n + prompt_n + predicted_n >= props?.default_generation_settings.n_ctx;
}

// `replaces` is a turn with nothing to lose. `fitInto` is a context's size, for which old turns are dropped.
export async function ask(chat, {parent, question, options, replaces, fitInto}) {
  const startedAt = performance.now(), aborter = new AbortController(), {signal} = aborter;
  let turn = {
    id: replaces?.id ?? newId(), parent: parent?.id, createdAt: replaces?.createdAt ?? Date.now(),
    seesFrom: replaces?.seesFrom ?? parent?.seesFrom ?? 0,  // the model is not shown turns from before this time
    question, thought: "", answer: "", state: "answering", heardAt: Date.now(),
  };
  const part = `turn/${turn.id}`;

  function update(changes, how) {
    if (signal.aborted) return;
    if (chat.get(part)?.question === undefined) return release();  // deleted, perhaps in another tab
    turn = {...turn, ...changes, heardAt: Date.now()};
    chat.set(part, turn, how);
  }
  function release() {
    aborter.abort();
    clearInterval(heartbeat);
    running.delete(turn.id);
  }
  function end(state, changes) {
    update({state, ...changes});
    release();
  }

  const heartbeat = setInterval(update, HEARTBEAT_MS);
  running.set(turn.id, end);
  chat.set(part, turn);
  chat.show(turn);
  try {
    let earlier = chat.before(turn).filter(one => one.createdAt >= turn.seesFrom);
    if (fitInto) {
      earlier = earlier.slice(await firstThatFits(options.system, earlier, question, SHARE_KEPT * fitInto, signal));
      update({seesFrom: (earlier[0] ?? turn).createdAt});
    }
    const body = {
      messages: messages(options.system, earlier, question),
      stream: true, temperature: options.temperature, max_tokens: options.limit,
    };
    for await (const event of events(await call("v1/chat/completions", {body, signal}))) {
      const {delta, finish_reason} = event.choices[0] ?? {};
      update({
        thought: turn.thought + (delta?.reasoning_content ?? ""),
        answer: turn.answer + (delta?.content ?? ""),
        firstTokenSeconds: turn.firstTokenSeconds ?? (performance.now() - startedAt) / 1000,
        timings: event.timings ?? turn.timings,
        finish: finish_reason ?? turn.finish,
      }, {isStreaming: true});
    }
    end("done", turn.finish === "length" && await hasFilledContext(turn.timings, signal) && {finish: "context"});
  } catch (error) {
    if (signal.aborted) return;
    end("failed", {problem: await explain(error, turn, options.system, signal)});
    if (error.status === 401) askForKey();
  }
}
