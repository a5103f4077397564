// Figures as people read them.

const FORMATS = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const decimal = (value, digits) => FORMATS[digits].format(value);
const count = (value) => decimal(value, 0);
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const signed = (value) => (value > 0 ? "+" : "") + count(value);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const greatest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const range = (length) => Array.from({ length }, (_, index) => index);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const KIB = 1024;

function share(part, whole) {
  if (!part || !whole) return "0%";
  return part < whole / 100 ? "<1%" : `${count((100 * part) / whole)}%`;
}

function size(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${decimal(bytes / KIB ** power, power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function metric(value, unit) {
  const rounded = Number(value.toPrecision(3));
  const power = rounded ? clamp(Math.floor(Math.log10(rounded) / 3), -3, 5) : 0;
  const prefix = ["n", "µ", "m", "", "k", "M", "G", "T", "P"][power + 3];
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${prefix}${unit}`;
}

/** Keeps the end, where exporters put what tells nodes apart. */
const shortened = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);
