// The open chat on the screen: its name, its turns and the message box.

import {deleteChat, send, stopAnswers} from "./actions.js";
import {hasBegun, isAnswering, isTooLong} from "./answers.js";
import {$, arrange, assign, onEnter} from "./dom.js";
import {exportChat} from "./export.js";
import {currentChat} from "./navigation.js";
import {announce, onChange} from "./store.js";
import {TurnView} from "./turn.js";

const NEAR_END_PX = 40, RECHECK_MS = 2000;

const views = new Map();  // kept for other chats too, so that coming back formats nothing again
let shownEnd = "", followsEnd = true, scrolledTo = 0, recheck;

function showTurns(chat, path) {
  const seesFrom = path.at(-1)?.seesFrom, firstSeen = path.findIndex(turn => turn.createdAt >= seesFrom);
  arrange($("turns"), path.map((turn, index) => {
    if (!views.has(turn.id)) views.set(turn.id, new TurnView());
    const wentLater = !hasBegun(turn) && !isTooLong(turn) && path.slice(index).find(hasBegun)?.seesFrom <= turn.createdAt;
    views.get(turn.id).show(chat, turn, {isCut: index > 0 && index === firstSeen, wentLater});
    return views.get(turn.id).node;
  }));
}

function show() {
  const chat = currentChat(), path = chat.path, isBusy = chat.turns.some(isAnswering);
  showTurns(chat, path);
  $("welcome").hidden = path.length > 0;
  $("export").disabled = $("delete").disabled = chat.isEmpty;
  $("stop").hidden = !isBusy;
  $("send").ariaDisabled = isBusy;
  if (!isBusy) assign($("hint"), "textContent", "");
  assign($("message"), "value", chat.draft);
  assign($("title"), "value", chat.get("title") ?? "");
  assign($("title"), "placeholder", chat.title);
  assign(document, "title", chat.isEmpty ? "manyslot" : `${chat.title} – manyslot`);

  const end = `${chat.id}/${chat.turns.at(-1)?.id}`;  // changes with another chat, or a new question
  if (end !== shownEnd) followsEnd = true;
  shownEnd = end;
  clearTimeout(recheck);
  if (isBusy) recheck = setTimeout(announce, RECHECK_MS);  // the tab that answers may have crashed
}

const scroller = $("scroller");
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= scrolledTo);
  scrolledTo = scroller.scrollTop;
};
// What the user unfolds or edits stays in view.
scroller.onclick = event => { if (event.target.closest("summary, [title=Edit]")) followsEnd = false; };
const resized = new ResizeObserver(() => { if (followsEnd) scroller.scrollTop = scroller.scrollHeight; });
resized.observe($("turns"));
resized.observe(scroller);

$("message").oninput = () => currentChat().set("draft", $("message").value);
onEnter($("message"), send);
$("composer").onsubmit = event => {
  event.preventDefault();
  send();
};
$("stop").onclick = stopAnswers;
$("title").oninput = () => currentChat().set("title", $("title").value);
onEnter($("title"), () => $("message").focus());
$("export").onclick = () => exportChat(currentChat());
$("delete").onclick = () => deleteChat(currentChat().id);
onChange(show);
