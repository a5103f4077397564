// Elements. Strings become text nodes and are never parsed, so a model's names stay text.

const byId = (id) => document.getElementById(id);
const rootStyle = getComputedStyle(document.documentElement);
const theme = (name) => rootStyle.getPropertyValue(`--${name}`).trim();
const PHASES = ["compute", "exchange", "sync"];

/** Children may be nested in arrays, and those that are false or null are left out. */
function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) parent.append(child);
  return parent;
}

const element = (tag, properties, ...children) =>
  fill(Object.assign(document.createElement(tag), properties), children);
const quiet = (...children) => element("div", { className: "quiet" }, children);
const plainButton = (text, onclick) => element("button", { className: "plain", onclick }, text);
const swatch = (colour) => element("span", { className: "swatch", style: `background: var(--${colour})` });
const joined = (items, separator) => items.flatMap((item, index) => (index ? [separator, item] : [item]));

/** The children of a legend, from pairs of a colour and its meaning. */
const legendOf = (pairs) => pairs.map(([colour, text]) => element("span", {}, swatch(colour), text));

/** A figure, marked with its key in what --json prints. */
function figure(key, text) {
  const span = element("span", {}, text);
  span.dataset.key = key;
  return span;
}

/** Text for a shell. A notebook's frame has no clipboard API, so the button copies a selection. */
function copyable(text) {
  const code = element("code", {}, text);
  const button = element("button", {}, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    if (document.execCommand("copy")) fill(button, "Copied");
  };
  return element("span", { className: "copyable" }, code, button);
}

/** The children of a <dl>, from pairs of a term and its value. */
const facts = (pairs) =>
  pairs.filter(Boolean).map(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]);

/** A stacked bar, from pairs of a colour and an amount. */
function bar(parts, whole) {
  const part = ([colour, amount]) =>
    element("span", { style: `background: var(--${colour}); width: ${(100 * amount) / (whole || 1)}%` });
  return element("div", { className: "bar" }, parts.map(part));
}

/** Asks the timeline to show a step: its first run, or the one for a micro-batch. */
const revealStep = (step, microBatch) =>
  document.dispatchEvent(new CustomEvent("reveal-step", { detail: { step, microBatch } }));

/** A long name wraps after its slashes. */
const breakable = (name) => name.split(/(?<=.\/)/).flatMap((part, index) => [index > 0 && element("wbr"), part]);

const operatorLink = ({ name, longest_step }, text = name) =>
  longest_step === null ? text : plainButton(breakable(text), () => revealStep(longest_step));
