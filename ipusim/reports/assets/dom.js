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

/** The children of a <dl>, from pairs of a term and its value. */
const facts = (pairs) =>
  pairs.filter(Boolean).map(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]);

/** A stacked bar, from pairs of a colour and an amount. */
function bar(parts, whole) {
  const part = ([colour, amount]) =>
    element("span", { style: `background: var(--${colour}); width: ${(100 * amount) / (whole || 1)}%` });
  return element("div", { className: "bar" }, parts.map(part));
}

/** Asks the timeline to show a step. */
const revealStep = (step) => document.dispatchEvent(new CustomEvent("reveal-step", { detail: step }));

const operatorLink = ({ name, longest_step }) =>
  longest_step === null ? name : plainButton(name, () => revealStep(longest_step));
