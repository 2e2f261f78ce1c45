// The live view of the server, from GET /status.

import {$, assign, element} from "./dom.js";
import {askForKey} from "./key.js";
import {json, needsKey} from "./server.js";
import {count, duration, whole} from "./units.js";
import {STATES, verdict} from "./verdict.js";

const POLL_MS = 1000, GIVE_UP_MS = 10000, CHART_POINTS = 60, REQUEST_ROWS = 5, MOST_SLOT_CELLS = 512;
const REFUSAL_SHOWN_S = 5;  // under load, the queue has room for a moment whenever a request ends
let previous = null, refusedAt = -Infinity, rates = [], isPolling = false;
let isOff = false;  // each refusal would be a line in the server's log

function showVerdict(tone, headline, reason) {
  $("verdict").className = `card ${tone}`;
  $("status-toggle").className = tone;
  $("enter-key").hidden = !needsKey;
  for (const id of ["headline", "summary"]) assign($(id), "textContent", headline);
  assign($("reason"), "textContent", reason);
}

function rateSince(earlier, status) {
  const seconds = status.time_s - earlier.time_s, perSecond = name => (status.totals[name] - earlier.totals[name]) / seconds;
  if (seconds <= 0 || status.totals.steps < earlier.totals.steps) return null;  // the server has restarted
  return {generated: perSecond("generated_tokens"), prompt: perSecond("prompt_tokens"), refused: perSecond("refused_requests")};
}

function showRates(rate) {
  rates = [...rates, rate].slice(-CHART_POINTS);
  const highest = Math.max(1, ...rates.flatMap(one => [one.generated, one.prompt]));
  for (const name of ["generated", "prompt"]) {
    $(`${name}-rate`).textContent = whole(rate[name]);
    const points = rates.map((one, index) => `${CHART_POINTS - rates.length + index},${100 - 100 * one[name] / highest}`);
    $(`${name}-line`).setAttribute("points", points.join(" "));
  }
}

function showSlots({slots, total_slots}) {
  const cells = Array.from({length: Math.min(total_slots, MOST_SLOT_CELLS)}, () => element("i", ""));
  const active = slots.filter(slot => slot.state !== "preempted");
  for (const slot of [...slots, ...active]) {  // another request may be using a paused one's slot
    if (cells[slot.id]) cells[slot.id].className = STATES[slot.state];
  }
  $("slots").replaceChildren(...cells);
  $("slots-note").textContent = `${whole(active.length)} of ${whole(total_slots)} busy`;
}

function showBar(prefix, usage, cachedMeaning) {
  for (const [name, meaning] of [["held", "in use"], ["cached", cachedMeaning]]) {
    const percent = 100 * usage[name] / Math.max(usage.total, 1);
    $(prefix + name).style.width = `${percent}%`;
    $(`${prefix}${name}-note`).textContent = `${whole(percent)}% ${meaning}`;
  }
}

function showPools({pool, window_pages, states, snapshots}) {
  $("pool-note").textContent = count(pool.total_pages * pool.page_tokens, "token");
  showBar("", {total: pool.total_pages, held: pool.held_pages, cached: pool.cached_pages}, "cached, and free to take");
  $("snapshots-card").hidden = !states.total && !window_pages.total;
  const [title, size] = states.total ? ["Recurrent states ", whole(states.total)]
                                     : ["Window pool ", count(window_pages.total * pool.page_tokens, "token")];
  $("snapshots-title").replaceChildren(title, element("span", "", size));
  const meaning = `in ${count(snapshots.count, "snapshot")} (${whole(snapshots.bytes / 2 ** 20)} MiB)`;
  showBar("snapshots-", states.total ? states : window_pages, meaning);
}

function showRequests(slots) {
  const isHeldUp = slot => slot.state !== "generating";
  const shown = [...slots].sort((a, b) => isHeldUp(b) - isHeldUp(a) || b.age_s - a.age_s).slice(0, REQUEST_ROWS);
  $("requests-card").hidden = !slots.length;
  $("requests-note").textContent = shown.length < slots.length ? `${shown.length} of ${slots.length}, held up or oldest` : "";
  $("requests").replaceChildren(...shown.map(slot => {
    const read = slot.state === "prompt" ? `${whole(slot.cached_tokens + slot.computed_tokens)} of ` : "";
    const cells = [STATES[slot.state], read + whole(slot.prompt_tokens), whole(slot.cached_tokens),
                   whole(slot.generated_tokens), duration(slot.queued_s), duration(slot.age_s)];
    return element("tr", STATES[slot.state], ...cells.map(text => element("td", "", text)));
  }));
}

function show(status) {
  const rate = previous && rateSince(previous, status), {cached_tokens, prompt_tokens} = status.totals;
  previous = status;
  assign($("model"), "textContent", status.model.replace(/^.*\/(?=[^/]*\.gguf$)/i, ""));  // a file's name, not its path
  $("queue").textContent = whole(status.queue.length);
  $("hits").textContent = `${whole(100 * cached_tokens / Math.max(cached_tokens + prompt_tokens, 1))}%`;
  if (rate) showRates(rate);
  if (rate?.refused > 0) refusedAt = status.time_s;
  const isBusy = status.slots.length > 0 || status.queue.length > 0 || rate?.refused > 0;
  showVerdict(...verdict(status, rate, isBusy && status.time_s - refusedAt < REFUSAL_SHOWN_S));
  showSlots(status);
  showPools(status);
  showRequests(status.slots);
}

function showFailure({status, message}) {
  previous = null;
  isOff = status === 501;
  if (status === 401) showVerdict("warn", "An API key is needed", "The server shows nothing without one.");
  else if (isOff) showVerdict("", "The live view is off", message);
  else if (status) showVerdict("warn", "Not serving", message);
  else showVerdict("bad", "No answer from the server", "It may have stopped. This page keeps trying.");
  if (status === 401 && needsKey) askForKey();
}

async function poll() {
  if (isPolling || isOff || document.hidden) return;
  if (needsKey && !$("enter-key").hidden) return;  // the user has been asked
  isPolling = true;
  try {
    show(await json("status", {signal: AbortSignal.timeout(GIVE_UP_MS)}));
  } catch (error) {
    showFailure(error);
  }
  $("status").classList.toggle("stale", !previous);
  isPolling = false;
}

$("key-dialog").addEventListener("close", poll);
setInterval(poll, POLL_MS);
poll();
