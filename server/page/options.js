// The options, which hold for every chat. They are kept as typed, and checked when they are used.

import {$, assign} from "./dom.js";
import {onChange, records, set} from "./store.js";

// Each reader gives NaN for what it refuses.
const NUMBERS = {
  temperature: {
    read: text => /^(\d+[.,]?\d*|[.,]\d+)$/.test(text) ? Number(text.replace(",", ".")) : NaN,
    cure: "Give a number from 0 up, such as 0.7.",
  },
  limit: {
    read: text => /^(-1|[1-9]\d*|[1-9]\d{0,2}([,. ]\d{3})+)$/.test(text) ? Number(text.replace(/[,. ]/g, "")) : NaN,
    cure: "Give a whole number from 1 up, or -1 for no limit.",
  },
};
const FIELDS = ["system", ...Object.keys(NUMBERS)];

const typed = name => records.get(`option/${name}`) ?? "";

function number(name) {
  const text = typed(name).normalize("NFKC").replace("−", "-").trim();
  const value = text ? NUMBERS[name].read(text) : undefined;
  return value > Number.MAX_SAFE_INTEGER ? NaN : value;
}

function check(name) {
  const isWrong = Number.isNaN(number(name));
  $(name).ariaInvalid = isWrong;
  $(`${name}-error`).textContent = isWrong ? NUMBERS[name].cure : "";
  return !isWrong;
}

function unfold(isOpen) {
  $("options").hidden = !isOpen;
  $("options-toggle").ariaExpanded = isOpen;
}

// If a field is wrong, this shows it and gives null.
export function checkedOptions() {
  const [wrong] = Object.keys(NUMBERS).filter(name => !check(name));
  if (!wrong) return {system: typed("system").trim(), temperature: number("temperature"), limit: number("limit")};
  unfold(true);
  $(wrong).focus();
  $(wrong).parentElement.scrollIntoView({block: "nearest"});
  return null;
}

$("options-toggle").onclick = () => unfold($("options").hidden);
for (const name of FIELDS) $(name).oninput = () => set(`option/${name}`, $(name).value);
onChange(() => {
  for (const name of FIELDS) assign($(name), "value", typed(name));
  for (const name in NUMBERS) if ($(name).ariaInvalid === "true") check(name);
  $("options-toggle").classList.toggle("changed", FIELDS.some(typed));
});
