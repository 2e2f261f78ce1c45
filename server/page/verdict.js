// Says in plain words what the server is doing, and what would make it faster.

import {count, duration} from "./units.js";

export const STATES = {generating: "answering", prompt: "reading", preempted: "paused"};
const MORE_MEMORY = "A smaller -c leaves memory for more.";
// The scheduler's reasons for a wait: a headline, and the cure.
const WAITS = {
  slots: ["Every slot is busy", "A larger -np starts them sooner, but each runs more slowly."],
  kv_pages: ["The KV pool is full", "The pool is the limit: raise -c."],
  window_pages: ["The window pool is full", `Each request needs pages for its sliding window. ${MORE_MEMORY}`],
  states: ["Every state is in use", `Each request needs a recurrent state. ${MORE_MEMORY}`],
  batch: ["The batch is full", "Fewer requests can run at once than there are slots: raise -b, or see the start of the log."],
  speed_floor: ["At the speed floor", "One more would slow answers below --min-tokens-per-second. Lower it, or add a server."],
  key_limit: ["A key is at its limit", "It already runs as many requests as it may. Its limit is in --api-key-file."],
  id_slot: ["A chosen slot is busy", "Without id_slot, a request takes any free slot."],
  flex: ["Flex requests are waiting", "They run when there is capacity to spare."],
  shared_prefix: ["Sharing a prompt", "Another request is computing the same prefix, which they will reuse."],
};
const OTHER_WAIT = ["Requests are waiting", ""];

function describeWaits({waiting = {}, queue}, paused) {
  const [first, ...others] = Object.entries(waiting).filter(([reason]) => WAITS[reason]).sort((a, b) => b[1] - a[1]);
  const [headline, cure] = WAITS[first?.[0]] ?? OTHER_WAIT;
  return [headline, [
    queue.length && `${count(queue.length, "request")} waiting, for up to ${duration(queue.oldest_wait_s)}.`,
    paused.length && `${count(paused.length, "request")} paused; nothing is lost.`,
    cure,
    ...others.map(([reason, requests]) => `${WAITS[reason][0]}, for ${count(requests, "request")}.`),
  ].filter(Boolean).join(" ")];
}

// The first cause that applies, as [tone, headline, reason].
export function verdict(status, rate, isRefusing) {
  const {slots, total_slots, queue, last_step} = status;
  const [answering, reading, paused] = Object.keys(STATES).map(state => slots.filter(slot => slot.state === state));
  const [cause, waits] = describeWaits(status, paused);
  if (isRefusing || slots.length + queue.length >= total_slots + queue.limit) {
    return ["bad", "The queue is full", `New requests are refused: add a server, or raise --max-queue. ${waits}`];
  }
  const isQueueing = queue.length > 0 && queue.oldest_wait_s >= 1 + 3 * last_step.seconds;  // not just for a step
  if (isQueueing || paused.length) return ["warn", cause, waits];
  const unread = reading.reduce((sum, slot) => sum + slot.prompt_tokens - slot.cached_tokens - slot.computed_tokens, 0);
  if (unread > 0 && reading.some(slot => slot.age_s >= 0.5)) {
    const pace = rate?.prompt ? `, about ${duration(unread / rate.prompt)} at this pace` : "";
    const others = answering.length ? " Answers slow down meanwhile; --step-budget-ms sets by how much." : "";
    return ["warn", `Reading ${count(reading.length, "prompt")}`,
            `${count(unread, "token")} not in the cache must be computed first${pace}.${others}`];
  }
  if (answering.length) {
    const pace = `A step takes ${duration(last_step.seconds)}.`;
    const deepest = Math.max(...answering.map(slot => slot.prompt_tokens + slot.generated_tokens));
    return ["", `Answering ${count(answering.length, "request")}`,
            `${pace} Steps grow with the number of requests and their length (now up to ${count(deepest, "token")}).`];
  }
  return slots.length || queue.length ? ["", "Starting", "New requests are joining the batch."]
                                      : ["", "Idle", "A new request starts at once."];
}
