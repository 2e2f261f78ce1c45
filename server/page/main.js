// Starts the page, and handles the keys and clicks that hold everywhere on it.

import {stopAnswers} from "./actions.js";
import "./conversation.js";
import {$, icon} from "./dom.js";
import {exportAll} from "./export.js";
import "./list.js";
import {openChat} from "./navigation.js";
import {showChat} from "./panels.js";
import "./status.js";
import {announce, isFull, onChange} from "./store.js";
import {startUndo} from "./undo.js";

for (const target of document.querySelectorAll("[data-icon]")) target.prepend(icon(target.dataset.icon));

// A button's first click may put something else under the pointer: the next chat's Delete, or a draft to select.
let beganOnButton = false;
function swallowRepeat(event) {
  if (event.detail < 2) {
    beganOnButton = event.target.closest("button") && !event.target.closest(".repeats, [aria-expanded]");
  } else if (beganOnButton) {
    event.preventDefault();
    event.stopPropagation();
  }
}
for (const type of ["mousedown", "click"]) addEventListener(type, swallowRepeat, {capture: true});

addEventListener("keydown", event => {
  if ($("key-dialog").open || event.isComposing) return;
  const isInField = event.target.matches("input, textarea");
  const isInput = event.ctrlKey || event.metaKey ? event.key === "v" : /^\S$/u.test(event.key) && !event.altKey;
  if (event.key === "Escape") {
    showChat();
    stopAnswers();
  } else if (!isInField && isInput) {
    $("message").focus();  // what is typed or pasted then lands there
  }
});

$("export-unsaved").onclick = exportAll;
onChange(() => { $("storage-notice").hidden = !isFull; });
startUndo(openChat);
showChat();
announce();
$("message").focus();
