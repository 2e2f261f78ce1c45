// The list of chats.

import {deleteChat} from "./actions.js";
import {isAnswering} from "./answers.js";
import {Chat, newId} from "./chats.js";
import {$, arrange, assign, element, iconButton} from "./dom.js";
import {exportAll} from "./export.js";
import {currentChat, openChat} from "./navigation.js";
import {onChange} from "./store.js";

const rows = new Map();

function newRow(id) {
  const link = Object.assign(element("a", "", element("span", ""), element("small", "faint")), {href: `#${id}`});
  link.onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;  // opens another tab
    event.preventDefault();
    openChat(id);
  };
  return element("li", "", link, iconButton("bin", "Delete chat", () => deleteChat(id)));
}

onChange(() => {
  const chats = Chat.all(), openId = currentChat().id;
  $("export-all").disabled = !chats.length;
  arrange($("chat-list"), chats.map(chat => {
    if (!rows.has(chat.id)) rows.set(chat.id, newRow(chat.id));
    const [link, remove] = rows.get(chat.id).children, [title, note] = link.children;
    assign(title, "textContent", chat.title);
    assign(note, "textContent", chat.turns.some(isAnswering) ? "answering" : chat.draft ? "draft" : "");
    assign(link, "ariaCurrent", chat.id === openId ? "page" : null);
    assign(remove, "ariaLabel", `Delete ${chat.title}`);
    return rows.get(chat.id);
  }));
});
$("new-chat").onclick = () => openChat(currentChat().isEmpty ? currentChat().id : newId());
$("export-all").onclick = exportAll;
