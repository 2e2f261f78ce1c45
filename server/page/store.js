// Records in the browser's storage, which all tabs share. Each is written whole and by itself, so that a tab never
// overwrites what another has added. localStorage is synchronous: a reload cannot come between a key press and its write.

const PREFIX = `manyslot:${new URL("..", import.meta.url).pathname}:`;  // servers may share an origin by --api-prefix
const STREAMING_SAVE_MS = 250, STREAMING_SHOW_MS = 30;

function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;  // the storage is full or blocked, or a record is damaged
  }
}

// What this tab alone keeps. It outlives a reload, and has a quota of its own.
export const ofTab = {
  get: name => attempt(() => JSON.parse(sessionStorage.getItem(PREFIX + name))),
  set: (name, value) => attempt(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value))),
};

export const records = new Map();
const unsaved = new Map(ofTab.get("unsaved"));  // key -> {value, replaces, isStreaming}; no value removes the record
const listeners = [];
let savedAt = 0, isAnnounced = false, streamingTimer;
export let isFull = false;
export let revision = 0;  // changes whenever a record does

const stored = key => attempt(() => JSON.parse(localStorage.getItem(PREFIX + key))) ?? undefined;

function refresh(key) {
  revision++;
  const value = unsaved.has(key) ? unsaved.get(key).value : stored(key);
  if (value === undefined) records.delete(key);
  else records.set(key, value);
}

function refreshAll() {
  records.clear();
  revision++;
  const names = (attempt(() => Object.keys(localStorage)) ?? []).filter(name => name.startsWith(PREFIX));
  for (const key of [...names.map(name => name.slice(PREFIX.length)), ...unsaved.keys()]) refresh(key);
  save();
}

function write(key, {value, replaces}) {
  if (value === undefined) {
    attempt(() => localStorage.removeItem(PREFIX + key));
    return true;
  }
  // While this text waited for room, another tab may have saved one in its place. Both are kept.
  const theirs = typeof value === "string" && stored(key);
  const merged = theirs && theirs !== replaces && !value.includes(theirs) ? `${theirs}\n${value}` : value;
  return attempt(() => {
    localStorage.setItem(PREFIX + key, JSON.stringify(merged));
    records.set(key, merged);
    revision++;
    return true;
  });
}

export function save() {
  const removalsFirst = [...unsaved].sort(([, a], [, b]) => (a.value !== undefined) - (b.value !== undefined));
  for (const [key, change] of removalsFirst) if (write(key, change)) unsaved.delete(key);
  ofTab.set("unsaved", [...unsaved]);
  isFull = unsaved.size > 0;
  savedAt = performance.now();
  announce();
}

// Without a value, or with an empty text, the record is removed.
export function set(key, value, {isStreaming = false} = {}) {
  const replaces = unsaved.has(key) ? unsaved.get(key).replaces : stored(key);
  unsaved.set(key, {value: value || undefined, replaces, isStreaming});
  refresh(key);
  if (!isStreaming || performance.now() - savedAt >= STREAMING_SAVE_MS) save();
  else streamingTimer ??= setTimeout(announce, STREAMING_SHOW_MS);
}

export const onChange = listener => listeners.push(listener);

export function announce() {
  if (isAnnounced) return;
  isAnnounced = true;
  queueMicrotask(() => {
    isAnnounced = false;
    streamingTimer = clearTimeout(streamingTimer);
    for (const listener of listeners) listener();
  });
}

addEventListener("storage", ({key: name}) => {
  if (name === null) return refreshAll();
  if (name.startsWith(PREFIX)) {
    const key = name.slice(PREFIX.length);
    if (unsaved.get(key)?.isStreaming) unsaved.delete(key);  // another tab has deleted the answer
    refresh(key);
  }
  if (isFull) save();  // another tab may have made room
  else announce();
});
addEventListener("pageshow", event => event.persisted && refreshAll());  // a page that was put away heard nothing
addEventListener("beforeunload", event => {
  save();
  if (isFull) event.preventDefault();
});
refreshAll();
