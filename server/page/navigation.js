// Which chat is open. The address names it, so that each tab has its own and Back works.

import {Chat, newId} from "./chats.js";
import {$} from "./dom.js";
import {showChat} from "./panels.js";
import {announce} from "./store.js";

let openId;

function followAddress() {
  openId = /^#([\w-]+)$/.exec(location.hash)?.[1] ?? Chat.all()[0]?.id ?? newId();
  history.replaceState(null, "", `#${openId}`);
  announce();
}

export const currentChat = () => Chat.withId(openId);

export function openChat(id) {
  if (id !== openId) history.pushState(null, "", `#${id}`);
  followAddress();
  showChat();
  $("message").focus();
}

addEventListener("popstate", followAddress);
followAddress();
