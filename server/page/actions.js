// What the user can do to a chat.

import {ask, hasBegun, isAnswering, stop, stopInThisTab} from "./answers.js";
import {Chat, newId} from "./chats.js";
import {$} from "./dom.js";
import {currentChat, openChat} from "./navigation.js";
import {checkedOptions} from "./options.js";
import {deleteWithUndo} from "./undo.js";

const focusMessage = () => $("message").focus();

export function stopAnswers() {
  currentChat().turns.filter(isAnswering).forEach(stop);
  focusMessage();
}

// Tells whether it was sent.
function submit(chat, request) {
  if (chat.turns.some(isAnswering)) {
    $("hint").textContent = "Wait for the answer, or stop it.";
    return false;
  }
  const options = checkedOptions();
  if (!options) return false;
  ask(chat, {...request, options});
  focusMessage();
  return true;
}

// Leading spaces stay: they may be the indentation of code.
const trimmed = text => text.replace(/^\s*\n/, "").trimEnd();

export function send() {
  const chat = currentChat(), question = trimmed(chat.draft);
  focusMessage();
  if (question && submit(chat, {parent: chat.path.at(-1), question})) chat.set("draft");
}

export function retry(turn, fitInto) {
  const chat = currentChat(), hasNothingToLose = !hasBegun(turn) && !chat.childrenOf(turn).length;
  const replaces = hasNothingToLose ? turn : undefined;
  submit(chat, {parent: chat.parentOf(turn), question: turn.question, replaces, fitInto});
}

export function askInNewChat(turn) {
  const chat = new Chat(newId());
  if (submit(chat, {question: turn.question})) openChat(chat.id);
}

export const edit = (turn, text) => currentChat().set(`edit/${turn.id}`, {text});

export function sendEdit(turn) {
  const chat = currentChat(), question = trimmed(chat.get(`edit/${turn.id}`).text);
  if (question && submit(chat, {parent: chat.parentOf(turn), question})) chat.set(`edit/${turn.id}`);
}

export function cancelEdit(turn) {
  const chat = currentChat(), part = `edit/${turn.id}`;
  if (chat.get(part).text === turn.question) chat.set(part);
  else deleteWithUndo("Discarded an edit.", chat, new Map([[chat.key(part)]]));
  focusMessage();
}

export function deleteTurn(turn) {
  const chat = currentChat(), {id, parent} = turn;
  deleteWithUndo("Deleted a message.", chat, new Map([[chat.key(`turn/${id}`), {id, parent}], [chat.key(`edit/${id}`)]]));
  focusMessage();
}

export function deleteChat(id) {
  const chat = Chat.withId(id);
  chat.turns.forEach(stopInThisTab);  // another tab would write its turn again; it stops once that is gone
  deleteWithUndo(`Deleted “${chat.title}”.`, chat, new Map(chat.keys.map(key => [key])));
  if (id === currentChat().id) openChat(newId());
  else focusMessage();
}
