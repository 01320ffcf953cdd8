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

function colourAt(index) {
  const palette = themed("series").split(/\s+/);
  return palette[index % palette.length];
}

function plain(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

const rounded = (value) => plain(Math.abs(value) < 1000 ? Number(value.toPrecision(3)) : value);
const percent = (value) => `${rounded(100 * value)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}
