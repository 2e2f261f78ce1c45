// Numbers as people read them.

export const whole = number => Math.round(number).toLocaleString("en");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const duration = seconds =>
  seconds < 1 ? `${whole(seconds * 1000)} ms` : `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
