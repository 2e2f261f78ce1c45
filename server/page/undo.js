// Deleting that can be taken back. The text leaves the shared storage at once, which makes room; this tab keeps a copy.

import {$, assign} from "./dom.js";
import {announce, ofTab, onChange, records, set} from "./store.js";

const deletions = ofTab.get("deletions") ?? [];

function keep() {
  ofTab.set("deletions", deletions);
  announce();
}

// `remains` maps keys to what is left of them, if anything.
export function deleteWithUndo(label, chat, remains) {
  deletions.push({label, chat: chat.id, records: [...remains.keys()].map(key => [key, records.get(key)])});
  keep();
  for (const [key, value] of remains) set(key, value);
}

export function startUndo(openChat) {
  $("undo").onclick = () => {
    const deletion = deletions.pop();
    for (const [key, value] of deletion.records) {
      const typedSince = typeof value === "string" && records.get(key);
      set(key, typedSince ? `${value}\n${typedSince}` : value);
    }
    keep();
    openChat(deletion.chat);
  };
  $("undo-dismiss").onclick = () => {
    deletions.length = 0;
    keep();
    $("message").focus();
  };
  onChange(() => {
    $("undo-notice").hidden = !deletions.length;
    assign($("undo-label"), "textContent", deletions.at(-1)?.label ?? "");
  });
}
