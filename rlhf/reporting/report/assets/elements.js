// Elements and numbers as the page shows them. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const note = (text, tag = "span") => element(tag, { className: "note" }, text);
const tableRow = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
const swatch = (colour) => element("span", { className: "swatch", style: `background: ${colour}` });
const fill = (node, ...children) => node.replaceChildren(...children.filter(Boolean));
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const warning = (text) => element("span", { className: "note warning" }, text);

// Gives a select its options, as [value, label], and returns the value chosen: the one wanted, if it is among them.
function offer(select, options, wanted, otherwise = options[0]?.[0]) {
  const same = ([value, label], at) => select.options[at].value === String(value) && select.options[at].text === label;
  if (options.length !== select.length || !options.every(same)) {
    fill(select, ...options.map(([value, label]) => new Option(label, value)));
  }
  const chosen = options.find(([value]) => String(value) === wanted)?.[0] ?? otherwise;
  select.value = chosen;
  return chosen;
}

// Drawing a row of buttons again must not take the keyboard's place in it.
function fillKeepingFocus(node, ...children) {
  const at = [...node.children].indexOf(document.activeElement);
  fill(node, ...children);
  node.children[at]?.focus({ preventScroll: true });
}

function plain(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

const rounded = (value) => plain(Math.abs(value) < 1000 ? Number(value.toPrecision(3)) : value);
const percent = (value) => `${rounded(100 * value)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const rangeText = (point, runs, format) =>
  "low" in point && `${runs > 1 ? "seeds" : "95% CI"} ${format(point.low)} to ${format(point.high)}`;

function duration(seconds) {
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}

// Where a key leads among `count` places, or null for a key that is not for moving.
function placeAfterKey({ key, altKey, ctrlKey, metaKey }, place, count, page) {
  const moves = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, PageUp: -page, PageDown: page };
  const move = { ...moves, Home: -count, End: count }[key];
  return !move || altKey || ctrlKey || metaKey ? null : Math.max(0, Math.min(count - 1, place + move));
}
