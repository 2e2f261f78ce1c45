// Chats, as records of the store:
//
//   chat/ID/turn/ID   {parent, createdAt, question, thought, answer, state, ...}, written by the tab that asks it
//   chat/ID/edit/ID   {text}: a question that is being edited
//   chat/ID/draft     the message box
//   chat/ID/title     a name that the user gave
//   chat/ID/shown     {turn}: picks among the versions
//
// Turns form a tree. An edit, a retry, or two tabs that send at once add a sibling, so nothing is overwritten.

import {records, revision, set} from "./store.js";

const TITLE_CHARACTERS = 80;

// It begins with the time. crypto.randomUUID is missing over plain HTTP.
export const newId = () => Date.now().toString(36) + "-" + crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

export class Chat {
  static #listed = {};

  constructor(id) {
    this.id = id;
    this.keys = [];
    this.turns = [];  // oldest first
  }

  // The most recently used first.
  static all() {
    if (Chat.#listed.revision !== revision) Chat.#listed = {revision, chats: Chat.#read()};
    return Chat.#listed.chats;
  }

  static #read() {
    const chats = new Map();
    for (const [key, value] of records) {
      const [kind, id, part] = key.split("/");
      if (kind !== "chat") continue;
      if (!chats.has(id)) chats.set(id, new Chat(id));
      chats.get(id).keys.push(key);
      if (part === "turn" && typeof value.question === "string") chats.get(id).turns.push(value);
    }
    for (const chat of chats.values()) chat.turns.sort((a, b) => a.createdAt - b.createdAt);
    return [...chats.values()].filter(chat => !chat.isEmpty).sort((a, b) => b.usedAt - a.usedAt);
  }

  static withId = id => Chat.all().find(chat => chat.id === id) ?? new Chat(id);

  key = part => `chat/${this.id}/${part}`;
  get = part => records.get(this.key(part));
  set = (part, value, how) => set(this.key(part), value, how);

  get draft() { return this.get("draft") ?? ""; }
  get isEmpty() { return !this.turns.length && !this.draft && !this.get("title"); }
  get usedAt() { return this.turns.at(-1)?.createdAt ?? parseInt(this.id, 36); }

  get title() {
    const text = this.get("title")?.trim() || this.turns[0]?.question || this.draft;
    return text.trim().slice(0, TITLE_CHARACTERS).replace(/\s+/g, " ") || "New chat";
  }

  // A deleted turn leaves only its link to its parent.
  parentOf(turn) {
    let parent = turn;
    do parent = this.get(`turn/${parent.parent}`); while (parent && parent.question === undefined);
    return parent;
  }

  childrenOf(parent) {
    if (!this.children) {
      this.children = new Map();
      for (const turn of this.turns) {
        const id = this.parentOf(turn)?.id;
        this.children.set(id, [...this.children.get(id) ?? [], turn]);
      }
    }
    return this.children.get(parent?.id) ?? [];
  }

  before(turn) {
    const earlier = [];
    while ((turn = this.parentOf(turn))) earlier.unshift(turn);
    return earlier;
  }

  // The turns on the screen: through the chosen version, and from there on by the newest.
  get path() {
    const chosen = this.get(`turn/${this.get("shown")?.turn}`);
    const path = chosen ? [...this.before(chosen), chosen].filter(turn => turn.question !== undefined) : [];
    for (let next; (next = this.childrenOf(path.at(-1)).at(-1));) path.push(next);
    return path;
  }

  show(turn) { this.set("shown", {turn: turn.id}); }
}
