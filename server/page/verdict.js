// Says in plain words what the server is doing, and what would make it faster.

import {count, duration} from "./units.js";

export const STATES = {generating: "answering", prompt: "reading", preempted: "paused"};
const MORE_MEMORY = "A smaller -c leaves memory for more.";
const SHORTAGES = {
  window_pages: ["The window pool is full", `Each request needs pages for its sliding window. ${MORE_MEMORY}`],
  states: ["Every state is in use", `Each request needs a recurrent state. ${MORE_MEMORY}`],
  batch: ["The batch is full", "Fewer requests can run at once than there are slots: raise -b, or see the start of the log."],
};

// The first cause that applies, as [tone, headline, reason].
export function verdict({slots, total_slots, queue, pool, shortage, last_step}, rate) {
  const [answering, reading, paused] = Object.keys(STATES).map(state => slots.filter(slot => slot.state === state));
  const waiting = `${count(queue.length, "request")} waiting, for up to ${duration(queue.oldest_wait_s)}.`;
  const isQueueing = queue.length > 0 && queue.oldest_wait_s >= 1 + 3 * last_step.seconds;  // not just for a step
  if (rate?.refused > 0) {
    return ["bad", "The queue is full", `New requests get a 503. ${waiting} Add a server, or raise --max-queue.`];
  }
  if (SHORTAGES[shortage] && (isQueueing || paused.length)) {
    const [headline, cause] = SHORTAGES[shortage];
    return ["warn", headline, `${isQueueing ? waiting : `${count(paused.length, "request")} paused.`} ${cause}`];
  }
  if (paused.length) {
    return ["warn", "The KV pool is full",
            `${count(paused.length, "request")} paused until others finish; nothing is lost. A larger -c avoids this.`];
  }
  if (isQueueing && slots.length >= total_slots) {
    return ["warn", "Every slot is busy", `${waiting} A larger -np starts them sooner, but each runs more slowly.`];
  }
  const unread = reading.reduce((sum, slot) => sum + slot.prompt_tokens - slot.cached_tokens - slot.computed_tokens, 0);
  if (unread > 0 && (isQueueing || reading.some(slot => slot.age_s >= 0.5))) {
    const pace = rate?.prompt ? `, about ${duration(unread / rate.prompt)} at this pace` : "";
    const others = answering.length ? " Answers slow down meanwhile; --step-budget-ms sets by how much." : "";
    return ["warn", `Reading ${count(reading.length, "prompt")}`,
            `${count(unread, "token")} not in the cache must be computed first${pace}.${others} ${isQueueing ? waiting : ""}`];
  }
  if (isQueueing) {
    const free = count((pool.total_pages - pool.held_pages) * pool.page_tokens, "token");
    return ["warn", "Waiting for room",
            `${waiting} Slots are free, so the next needs more than the pool's ${free} left (raise -c), or a busy id_slot.`];
  }
  if (answering.length) {
    const pace = `A step takes ${duration(last_step.seconds)} and gives ${answering.length > 1 ? "each" : "it"} one token.`;
    const deepest = Math.max(...answering.map(slot => slot.prompt_tokens + slot.generated_tokens));
    return ["", `Answering ${count(answering.length, "request")}`,
            `${pace} Steps grow with the number of requests and their length (now up to ${count(deepest, "token")}).`];
  }
  return slots.length || queue.length ? ["", "Starting", "New requests are joining the batch."]
                                      : ["", "Idle", "A new request starts at once."];
}
