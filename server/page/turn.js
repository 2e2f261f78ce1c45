// One question and its answer on the screen.

import {askInNewChat, cancelEdit, deleteTurn, edit, retry, sendEdit} from "./actions.js";
import {hasBegun, isAnswering, isTooLong} from "./answers.js";
import {arrange, assign, button, copyButton, element, iconButton, onEnter} from "./dom.js";
import {Markdown} from "./markdown.js";
import {currentChat} from "./navigation.js";
import {count, duration, whole} from "./units.js";

const ENDINGS = {length: "reached the token limit", context: "the chat is full"};

function describe({state, timings, firstTokenSeconds, finish}) {
  return [
    timings && count(timings.predicted_n, "token"),
    timings?.predicted_per_second && `${whole(timings.predicted_per_second)} tokens/s`,
    firstTokenSeconds && `first token after ${duration(firstTokenSeconds)}`,
    timings && `prompt ${whole(timings.cache_n + timings.prompt_n)}, ${whole(timings.cache_n)} cached`,
    state === "stopped" ? "stopped" : ENDINGS[finish],
  ].filter(Boolean).join(" · ");
}

export class TurnView {
  node = element("article", "turn");
  #turn = null;
  #look = "";
  #cut = element("p", "cut faint", "The model no longer sees the turns above.");
  #question = element("p", "user text");
  #editBox = Object.assign(element("textarea", ""), {ariaLabel: "Edited message", rows: 3, dir: "auto"});
  #editor = element("div", "editor", this.#editBox, element(
    "div", "row", button("Cancel", () => cancelEdit(this.#turn)), button("Send edit", () => sendEdit(this.#turn), "main"),
  ));
  #thoughtLabel = element("summary", "");
  #thoughtText = element("p", "text", new Text());
  #thought = element("details", "thought", this.#thoughtLabel, this.#thoughtText);
  #answer = new Markdown();
  #footer = [];

  constructor() {
    this.#question.dir = "auto";
    this.#editBox.oninput = () => edit(this.#turn, this.#editBox.value);
    onEnter(this.#editBox, () => sendEdit(this.#turn));
  }

  // `isCut`: the model's view of the chat begins here. `wentLater`: a later question carried this one along.
  show(chat, turn, {isCut, wentLater}) {
    if (turn !== this.#turn) this.#showTexts(turn);
    const editing = chat.get(`edit/${turn.id}`), isLive = isAnswering(turn);
    const versions = chat.childrenOf(chat.parentOf(turn));
    const look = JSON.stringify(
      [turn.state, turn.problem, isLive, !turn.answer, !turn.thought, wentLater, versions.map(one => one.id)],
    );
    if (look !== this.#look) {
      this.#look = look;
      this.node.ariaBusy = isLive;
      this.#thoughtLabel.textContent = isLive && !turn.answer ? "Thinking…" : "Thoughts";
      this.#question.classList.toggle("unsent", turn.state === "failed" && !hasBegun(turn) && !wentLater);
      this.#footer = isLive ? [element("p", "progress faint", hasBegun(turn) ? "Answering" : "Waiting for the model")]
                            : this.#ending(versions, wentLater);
    }
    if (editing) assign(this.#editBox, "value", editing.text);
    arrange(this.node, [
      isCut && this.#cut, editing ? this.#editor : this.#question,
      turn.thought && this.#thought, turn.answer && this.#answer.node, ...this.#footer,
    ].filter(Boolean));
  }

  #showTexts(turn) {
    const thought = this.#thoughtText.firstChild, trimmed = turn.thought.trimStart();
    if (!trimmed.startsWith(thought.data)) thought.data = "";
    thought.appendData(trimmed.slice(thought.length));
    if (!turn.answer.startsWith(this.#turn?.answer ?? "")) this.#answer = new Markdown();
    this.#answer.show(turn.answer);
    assign(this.#question, "textContent", turn.question);
    this.#turn = turn;
  }

  #edit = () => {
    if (!this.#editor.isConnected) edit(this.#turn, this.#turn.question);
    queueMicrotask(() => this.#editBox.focus());  // once it is shown
  };

  #ending(versions, wentLater) {
    const turn = this.#turn, hasProblem = !["done", "stopped"].includes(turn.state) && !wentLater;
    const note = wentLater ? "Sent with a later message" : describe(turn);
    return [hasProblem && this.#problem(), element(
      "div", "tools",
      versions.length > 1 && this.#versions(versions),
      turn.answer && copyButton("Copy answer", () => turn.answer),
      !hasProblem && iconButton("pencil", "Edit", this.#edit),
      !hasProblem && iconButton("again", "Retry", () => retry(turn)),
      iconButton("bin", "Delete this message", () => deleteTurn(turn)),
      element("span", "timings faint", note),
    )];
  }

  #problem() {
    const turn = this.#turn, {kind, contextTokens, text = "The page was closed before the answer ended."} = turn.problem ?? {};
    const cures = kind === "full"
      ? [button("Ask in a new chat", () => askInNewChat(turn)), button("Drop old turns", () => retry(turn, contextTokens))]
      : [button("Retry", () => retry(turn))];
    const lead = turn.problem && !hasBegun(turn) ? "Not sent. " : "Interrupted. ";
    const words = element("p", "text", element("b", "", lead), text, isTooLong(turn) && " Later turns leave it out.");
    return element("div", "problem", words, element("div", "row", ...cures, button("Edit", this.#edit)));
  }

  #versions(versions) {
    const index = versions.findIndex(one => one.id === this.#turn.id);
    const step = (name, label, to) => Object.assign(iconButton(name, label, () => {
      currentChat().show(to);
      // This turn leaves the screen, and the focus would leave with it.
      const place = [...this.node.parentNode.children].indexOf(this.node), list = this.node.parentNode;
      queueMicrotask(() => list.children[place].querySelector(".versions button:enabled")?.focus());
    }), {disabled: !to});
    return element(
      "span", "versions faint repeats", step("left", "Previous version", versions[index - 1]),
      `${index + 1} / ${versions.length}`, step("right", "Next version", versions[index + 1]),
    );
  }
}
