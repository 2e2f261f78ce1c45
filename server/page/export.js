// Saves chats as files.

import {Chat} from "./chats.js";
import {records} from "./store.js";

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], {type}));
  Object.assign(document.createElement("a"), {href, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// What is on the screen, as Markdown.
export function exportChat(chat) {
  const section = (heading, text) => text ? `\n## ${heading}\n\n${text}\n` : "";
  const turns = chat.path.map(
    turn => section("You", turn.question) + section("Thoughts", turn.thought.trim()) + section("Model", turn.answer),
  );
  const name = chat.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-").slice(0, 50).replace(/^-|-$/g, "") || "chat";
  download(`${name}.md`, "text/markdown", `# ${chat.title}\n${turns.join("")}${section("Draft", chat.draft)}`);
}

// Everything, with every version of every turn, as JSON.
export function exportAll() {
  const chats = Chat.all().map(chat => ({
    title: chat.title,
    draft: chat.draft,
    turns: chat.turns.map(turn => ({
      id: turn.id, parent: chat.parentOf(turn)?.id ?? null, time: new Date(turn.createdAt),
      question: turn.question, edit: chat.get(`edit/${turn.id}`)?.text, thought: turn.thought, answer: turn.answer,
    })),
  }));
  const options = [...records].filter(([key]) => key.startsWith("option/")).map(([key, value]) => [key.split("/")[1], value]);
  download("manyslot-chats.json", "application/json", JSON.stringify({options: Object.fromEntries(options), chats}, null, 2));
}
