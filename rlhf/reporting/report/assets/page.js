// What every section uses: element builders, number formats, and the view's state in the page's address.
// Logged text only ever enters the page as text nodes, never as HTML.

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

// Fills a select with `options`, each a [value, label]. Selects and returns `wanted` if it is one, or else `otherwise`.
function offer(select, options, wanted, otherwise = options[0]?.[0]) {
  const same = ([value, label], at) => select.options[at].value === String(value) && select.options[at].text === label;
  if (options.length !== select.length || !options.every(same)) {
    fill(select, ...options.map(([value, label]) => new Option(label, value)));
  }
  const chosen = options.find(([value]) => String(value) === wanted)?.[0] ?? otherwise;
  select.value = chosen;
  return chosen;
}

// Replaces a node's children, and keeps the keyboard focus at the same position among its buttons.
function fillKeepingFocus(node, ...children) {
  const buttons = () => [...node.querySelectorAll("button")];
  const at = buttons().indexOf(document.activeElement);
  fill(node, ...children);
  buttons()[at]?.focus({ preventScroll: true });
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

// Returns the index among `count` items that an arrow, Page, Home or End key moves to, or null for any other key.
function placeAfterKey({ key, altKey, ctrlKey, metaKey }, place, count, page) {
  const moves = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, PageUp: -page, PageDown: page };
  const move = { ...moves, Home: -count, End: count }[key];
  return !move || altKey || ctrlKey || metaKey ? null : Math.max(0, Math.min(count - 1, place + move));
}

// The state of the view is kept only in the URL's fragment, so a reload, Back and a shared link show the same thing.
const address = {
  values: new URLSearchParams(location.hash.slice(1)),
  watchers: new Map(),
  gesture: null,

  get: (key) => address.values.get(key),
  all: (key) => address.values.getAll(key),

  // Returns the current values with `changes` applied. A change is a value, a list of values, or null to unset.
  with(changes) {
    const values = new URLSearchParams(address.values);
    for (const [key, value] of Object.entries(changes)) {
      values.delete(key);
      for (const one of [value ?? []].flat()) values.append(key, one);
    }
    return values;
  },

  // Applies `changes` and redraws. Successive changes of one `gesture`, such as typing, make one history entry.
  set(changes, gesture = null) {
    const values = address.with(changes);
    if (String(values) === String(address.values)) return;
    const continues = gesture && gesture === address.gesture;
    if (!continues) keepPlace();
    address.show(values, gesture);
    history[continues ? "replaceState" : "pushState"]({ top: scrollY }, "", `#${values}`);
  },

  // Calls `draw` now, and whenever one of the keys changes. With no keys, that is any key.
  // A later watcher with the same `name` replaces this one, as when a live page gets new data.
  watch(name, keys, draw) {
    const read = () => (keys ? JSON.stringify(keys.map(address.all)) : String(address.values));
    let drawn = read();
    address.watchers.set(name, () => {
      const now = read();
      if (now === drawn) return;
      drawn = now;
      draw();
    });
    draw();
  },

  show(values, gesture = null) {
    Object.assign(address, { values, gesture });
    address.watchers.forEach((watcher) => watcher());
  },
};

// The browser would restore the scroll position before the page is drawn, and then push it down as charts appear.
history.scrollRestoration = "manual";
const keepPlace = () => history.replaceState({ top: scrollY }, "");
const restorePlace = () => history.state && scrollTo(0, history.state.top);
for (const event of ["scrollend", "beforeunload"]) addEventListener(event, keepPlace);

addEventListener("popstate", () => {
  address.show(new URLSearchParams(location.hash.slice(1)));
  restorePlace();
});
