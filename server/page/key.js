// The dialog that asks for the API key.

import {$} from "./dom.js";
import {useKey} from "./server.js";

export function askForKey() {
  if ($("key-dialog").open) return;
  document.activeElement.blur();  // Chromium would give the focus back without a caret, and typing would go nowhere
  $("key-dialog").showModal();
}

$("key-form").onsubmit = async event => {
  event.preventDefault();
  $("key-error").textContent = "";
  try {
    await useKey($("key").value.trim());
    $("key-dialog").close();
  } catch (error) {
    const cause = error.status ? `The server cannot check it yet: ${error.message}` : "The server does not answer.";
    $("key-error").textContent = error.status === 401 ? "That key was refused." : cause;
    $("key").select();
  }
};
$("key-dialog").onclose = () => {
  $("key").value = $("key-error").textContent = "";
  $("message").focus();
};
$("key-later").onclick = () => $("key-dialog").close();
$("enter-key").onclick = askForKey;
