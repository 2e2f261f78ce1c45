// The panels beside the chat. On a narrow screen, one that is opened takes the chat's place.

import {$} from "./dom.js";
import {onChange, records, set} from "./store.js";

const PANELS = ["chats", "status"];
const narrow = matchMedia("(max-width: 1020px)");  // as in layout.css
let instead = null;

const isShown = name => narrow.matches ? instead === name : !records.has(`folded/${name}`);

function layOut() {
  for (const name of PANELS) {
    $(name).hidden = !isShown(name);
    $(`${name}-toggle`).ariaExpanded = isShown(name);
  }
  document.querySelector("main").hidden = narrow.matches && instead !== null;
}

export function showChat() {
  instead = null;
  layOut();
}

for (const name of PANELS) {
  $(`${name}-toggle`).onclick = () => {
    if (narrow.matches) instead = isShown(name) ? null : name;
    else set(`folded/${name}`, isShown(name) || undefined);
    layOut();
  };
}
narrow.onchange = showChat;
onChange(layOut);
