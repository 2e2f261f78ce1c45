// Builds elements. Strings become text nodes, never markup.

const ICONS = {
  panel: "M4 5h16v14H4zM9.5 5v14",
  plus: "M12 5v14M5 12h14",
  cross: "M6 6l12 12M18 6 6 18",
  download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 19.5h14",
  bin: "M5 7h14M10 7V4.5h4V7M7 7l1 12.5h8L17 7",
  copy: "M9 9h11v11H9zM15 6V4H4v11h2",
  tick: "M5 12.5l4.5 4.5L19 7.5",
  pencil: "M5 19l1-4.5L16 4.5 19.5 8l-10 10zM13.5 7l3.5 3.5",
  again: "M19 12a7 7 0 1 1-2.5-5.4L19 9M19 4.5V9h-4.5",
  sliders: "M4 8h16M4 16h16M9 5v6M15 13v6",
  left: "M14.5 6l-6 6 6 6",
  right: "M9.5 6l6 6-6 6",
};
const COPIED_MS = 1500;
const touchOnly = matchMedia("(pointer: coarse) and (not (any-pointer: fine))");  // its keyboard has no Shift+Enter

export const $ = id => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children.filter(Boolean));
  return made;
}

export function icon(name) {
  const [svg, path] = ["svg", "path"].map(tag => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export const button = (label, onclick, className = "") =>
  Object.assign(element("button", className, label), {type: "button", onclick});

export const iconButton = (name, label, onclick) =>
  Object.assign(button(icon(name), onclick, "icon"), {title: label, ariaLabel: label});

export function copyButton(label, text) {
  const made = iconButton("copy", label, async () => {
    await copy(text());
    made.replaceChildren(icon("tick"));
    setTimeout(() => made.replaceChildren(icon("copy")), COPIED_MS);
  });
  return made;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, browsers offer only the older call.
  document.addEventListener("copy", event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, {once: true});
  document.execCommand("copy");
}

export function onEnter(field, action) {
  field.onkeydown = event => {
    const isComposing = event.isComposing || event.keyCode === 229;  // Safari gives only the code
    const startsLine = event.shiftKey || (touchOnly.matches && field.type === "textarea");
    if (event.key !== "Enter" || startsLine || isComposing) return;
    event.preventDefault();
    action();
  };
}

// These two leave alone what is right already, and with it the caret, the selection and the focus.

export function assign(target, property, value) {
  if (target[property] !== value) target[property] = value;
}

export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}
