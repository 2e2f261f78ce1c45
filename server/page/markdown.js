// Shows an answer as Markdown. The server renders and sanitises it (server/api/page/markdown.py); this is the only
// place where HTML enters the page. What the server has not rendered, or cannot, is shown as plain text.

import {arrange, copyButton, element} from "./dom.js";
import {json, needsKey} from "./server.js";

const REST_MS = 200, REST_PER_WORK = 4, RETRY_MS = 2000, GIVE_UP_MS = 20000;

const waiting = [];  // one call at a time, the newest answer first
let isWorking = false;

async function work() {
  if (isWorking) return;
  isWorking = true;
  for (let view; (view = waiting.pop());) {
    if (!needsKey && await view.format()) continue;
    waiting.unshift(view);
    await new Promise(resolve => setTimeout(resolve, RETRY_MS));
  }
  isWorking = false;
}

function blocksOf(html) {
  const {content} = Object.assign(document.createElement("template"), {innerHTML: html});
  for (const pre of content.querySelectorAll("pre")) {
    const language = pre.firstChild.className.replace("language-", "");
    const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""));
    const frame = element("div", "code", element("div", "code-head faint", element("span", "", language), copy));
    pre.replaceWith(frame);
    frame.append(pre);
    pre.tabIndex = 0;  // so that keys can scroll it
  }
  for (const table of content.querySelectorAll("table")) table.tabIndex = 0;
  for (const block of content.children) block.dir = "auto";
  return [...content.children];
}

export class Markdown {
  node = element("div", "markdown");
  #text = "";
  #formatted = "";  // the start of the text that the blocks show
  #settled = [];  // blocks that more text cannot change
  #settledLines = 0;
  #open = [];
  #plain = element("span", "text");
  #isScheduled = false;
  #isRefused = false;
  #restUntil = 0;

  // The text only ever grows.
  show(text) {
    this.#text = text.replace(/\r\n?/g, "\n");
    const rest = this.#text.slice(this.#formatted.length);
    this.#plain.textContent = rest;
    if (rest) this.#end().append(this.#plain);
    else this.#plain.remove();
    if (!rest || this.#isScheduled || this.#isRefused) return;
    this.#isScheduled = true;
    setTimeout(() => {
      waiting.push(this);
      setTimeout(work);  // after the other answers of a chat that has just been opened
    }, this.#restUntil - performance.now());
  }

  #end() {
    const last = this.#open.at(-1);
    if (!last || this.#isRefused || this.#formatted.endsWith("\n\n")) return this.node;
    return [last, ...last.querySelectorAll("p, li, pre code, th, td")].at(-1);
  }

  // Gives false if it should be tried again.
  async format() {
    const text = this.#text, startedAt = performance.now();
    const body = {text: text.split("\n").slice(this.#settledLines).join("\n")};
    try {
      const rendered = await json("page/markdown", {body, signal: AbortSignal.timeout(GIVE_UP_MS)});
      this.#plain.remove();
      this.#settled.push(...blocksOf(rendered.settled_html));
      this.#settledLines += rendered.settled_lines;
      this.#open = blocksOf(rendered.open_html);
      this.#formatted = text;
      arrange(this.node, [...this.#settled, ...this.#open]);
    } catch (error) {
      if (error.status !== 413) return false;
      this.#isRefused = true;
    }
    // The server's cores are for the model.
    this.#restUntil = performance.now() + Math.max(REST_MS, REST_PER_WORK * (performance.now() - startedAt));
    this.#isScheduled = false;
    this.show(this.#text);
    return true;
  }
}
