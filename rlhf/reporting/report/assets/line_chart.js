// A line chart on a canvas, with steps along its x axis, and the readout of its values at one step.

const MAX_TICKS = 6;
const FONT_SIZE = 11;
const TICK_LENGTH = 6;

// Returns the smallest spacing of 1, 2 or 5 times a power of ten at which MAX_TICKS ticks span `low` to `high`.
function tickSpacing(low, high) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / (MAX_TICKS - 1)));
  const spacings = [1, 2, 5, 10, 20].map((multiple) => multiple * unit);
  return spacings.find((spacing) => Math.ceil(high / spacing) - Math.floor(low / spacing) < MAX_TICKS);
}

// Returns evenly spaced round values that enclose all of `values`, and `min` if it is given.
function valueTicks(values, min) {
  let low = values.reduce((least, value) => Math.min(least, value), min ?? values[0] ?? 0);
  let high = values.reduce((most, value) => Math.max(most, value), low);
  if (high - low <= 1e-9 * Math.abs(high)) {
    // A flat line still needs a range around it.
    const margin = 0.05 * Math.abs(high);
    [low, high] = margin ? [low - margin, high + margin] : [0, 0.01];
  }
  const spacing = tickSpacing(low, high);
  const [first, last] = [Math.floor(low / spacing), Math.ceil(high / spacing)];
  return Array.from({ length: last - first + 1 }, (_, at) => Number(((first + at) * spacing).toPrecision(12)));
}

// Returns `firstStep`, round steps, and `lastStep`. A round step too near to either is left out.
function stepTicks(firstStep, lastStep) {
  const spacing = Math.max(1, tickSpacing(0, lastStep - firstStep));
  const [first, last] = [Math.floor(firstStep / spacing + 1.5), Math.round(lastStep / spacing)];
  return [firstStep, ...Array.from({ length: last - first }, (_, at) => (first + at) * spacing), lastStep];
}

// Splits a line's points wherever two are more than `maxGap` steps apart.
function splitAtGaps(points, maxGap) {
  const pieces = [];
  points.forEach((point, at) => {
    if (!at || point.x - points[at - 1].x > maxGap) pieces.push([]);
    pieces.at(-1).push(point);
  });
  return pieces;
}

// The chart fills its canvas, and draws itself again when that changes size.
// A data set is {data: [{x, y}], colour, width, hasDots, fillDownTo}. It is drawn as a line or, with the points
// `fillDownTo`, as a band. `format` writes the y axis's labels, and `decorate(chart)` draws on top of the data.
// No line joins points that are more than `maxGap` steps apart.
class LineChart {
  constructor(canvas, { datasets, firstStep, lastStep, maxGap = Infinity, min, format, decorate }) {
    const context = canvas.getContext("2d");
    Object.assign(this, { canvas, context, datasets, firstStep, lastStep, maxGap, format, decorate });
    const values = datasets.flatMap(({ data }) => data.map(({ y }) => y));
    this.ticks = valueTicks(values, min);
    canvas.chart = this;
    this.draw();
    new ResizeObserver((_, observer) => {
      if (!canvas.isConnected) observer.disconnect();
      else if (canvas.clientWidth !== this.width || canvas.clientHeight !== this.height) this.draw();
    }).observe(canvas);
  }

  xOf(step) {
    const share = (step - this.firstStep) / (this.lastStep - this.firstStep);
    return this.area.left + share * (this.area.right - this.area.left);
  }

  stepAt(x) {
    const share = (x - this.area.left) / (this.area.right - this.area.left);
    return this.firstStep + share * (this.lastStep - this.firstStep);
  }

  yOf(value) {
    const [low, high] = [this.ticks[0], this.ticks.at(-1)];
    return this.area.bottom - ((value - low) / (high - low)) * (this.area.bottom - this.area.top);
  }

  // Strokes a path that is written as in SVG, in pixels.
  stroke(path, strokeStyle, lineWidth, dash = []) {
    Object.assign(this.context, { strokeStyle, lineWidth, lineJoin: "round" }).setLineDash(dash);
    this.context.stroke(new Path2D(path));
  }

  fill(path, fillStyle) {
    Object.assign(this.context, { fillStyle }).fill(new Path2D(path));
  }

  draw() {
    const { canvas, context } = this;
    [this.width, this.height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [this.width, this.height].map((size) => Math.round(size * devicePixelRatio));
    context.scale(devicePixelRatio, devicePixelRatio);
    this.drawAxes();
    // The band around a single point may reach past the ends of the x axis.
    context.clip(new Path2D(`M${this.area.left - 8} 0H${this.area.right + 8}V${this.height}H${this.area.left - 8}`));
    // Bands and unsmoothed values go behind every line.
    const layers = this.datasets.toSorted((a, b) => (a.width ?? 0) - (b.width ?? 0));
    layers.forEach((dataset) => this.drawDataset(dataset));
    this.decorate(this);
  }

  // Sets `area`, the pixels that the labels leave for the data, and draws the grid and the labels around it.
  drawAxes() {
    const { context, ticks } = this;
    context.font = `${FONT_SIZE}px ${getComputedStyle(document.body).fontFamily}`;
    const widthOf = (text) => context.measureText(text).width;
    const labels = ticks.map((tick) => this.format(tick));
    const left = Math.max(...labels.map(widthOf)) + 2 * TICK_LENGTH;
    const right = this.width - Math.max(8, widthOf(plain(this.lastStep)) / 2 + 1);
    const bottom = this.height - TICK_LENGTH - 2.5 * FONT_SIZE;
    this.area = { left, right, top: FONT_SIZE, bottom };

    Object.assign(context, { fillStyle: themed("muted"), textAlign: "right", textBaseline: "middle" });
    ticks.forEach((tick, at) => {
      const y = Math.floor(this.yOf(tick)) + 0.5; // in the middle of a pixel, so that the line is sharp
      this.stroke(`M${left - TICK_LENGTH} ${y}H${right}`, themed("line"), 1);
      context.fillText(labels[at], left - 1.5 * TICK_LENGTH, y);
    });
    Object.assign(context, { textAlign: "center", textBaseline: "top" });
    for (const step of stepTicks(this.firstStep, this.lastStep)) {
      context.fillText(plain(step), this.xOf(step), bottom + TICK_LENGTH);
    }
    context.fillText("step", (left + right) / 2, this.height - FONT_SIZE - 1);
  }

  drawDataset({ data, colour, width, hasDots, fillDownTo }) {
    const through = (points) => `M${points.map(({ x, y }) => `${this.xOf(x)} ${this.yOf(y)}`).join("L")}`;
    const pieces = splitAtGaps(data, this.maxGap);
    const lowerEdges = fillDownTo && splitAtGaps(fillDownTo, this.maxGap);
    if (fillDownTo) pieces.forEach((piece, at) => this.fill(through([...piece, ...lowerEdges[at].reverse()]), colour));
    if (!width) return;
    this.stroke(pieces.map(through).join(""), colour, width);
    const dots = hasDots ? data : pieces.filter((piece) => piece.length === 1).flat();
    this.fill(dots.map(({ x, y }) => circlePath(this.xOf(x), this.yOf(y), 2.5)).join(""), colour);
  }
}

const circlePath = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

// The readout is an HTML box, since the canvas is too small for the values of many runs.

const WINDOW_MARGIN = 8;

// Shows the chart's values at the step that the pointer or the arrow keys choose.
// `read(step)` returns a title and rows of {colour, label, value, remark, y}.
function attachReadout(chart, steps, read) {
  const { canvas } = chart;
  const cursor = element("div", { className: "cursor" });
  let place = steps.length - 1;

  function show(at) {
    place = at;
    const { title, rows } = read(steps[at]);
    const x = chart.xOf(steps[at]);
    const { top, bottom } = chart.area;
    const dot = ({ colour, y }) => element("i", { style: `background: ${colour}; top: ${chart.yOf(y) - top}px` });
    document.querySelector(".cursor")?.remove();
    cursor.style = `left: ${x}px; top: ${top}px; height: ${bottom - top}px`;
    fill(cursor, ...rows.filter(({ y }) => y !== undefined).map(dot));
    canvas.after(cursor);
    showReadout(title, rows, canvas.getBoundingClientRect(), x);
  }

  canvas.onpointermove = canvas.onpointerdown = ({ offsetX }) => {
    const distances = steps.map((step) => Math.abs(step - chart.stepAt(offsetX)));
    show(distances.reduce((best, distance, at) => (distance < distances[best] ? at : best), 0));
  };
  canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || hideReadout();
  canvas.onblur = () => cursor.isConnected && hideReadout();
  canvas.onfocus = () => {
    if (canvas.matches(":focus-visible")) canvas.closest("figure").scrollIntoView({ block: "nearest" });
    show(place);
  };
  canvas.onkeydown = (event) => {
    if (event.key === "Escape") hideReadout();
    const next = placeAfterKey(event, place, steps.length, Math.ceil(steps.length / 10));
    if (next === null) return;
    event.preventDefault();
    show(next);
  };
}

function hideReadout() {
  byId("readout").hidden = true;
  document.querySelector(".cursor")?.remove();
}

addEventListener("resize", hideReadout);

// Places the readout beside the cursor if it fits there, or else under or over the chart, inside the window.
function showReadout(title, rows, plot, x) {
  const box = byId("readout");
  const { clientWidth: right, clientHeight: bottom } = document.documentElement;
  const row = ({ colour, label, value, remark }) =>
    tableRow("td", [[swatch(colour), label], element("b", {}, value), remark && note(remark)]);
  const tables = element("div", {});
  Object.assign(box, { hidden: false, style: "left: 0; top: 0" });
  fill(box, element("p", {}, title), tables);
  for (let columns = 1; columns <= Math.max(1, right / 260); columns++) {
    const size = Math.ceil(rows.length / columns);
    const part = (_, at) => element("table", {}, ...rows.slice(at * size, (at + 1) * size).map(row));
    fill(tables, ...Array.from({ length: columns }, part));
    if (box.offsetHeight <= bottom - 2 * WINDOW_MARGIN) break;
  }
  const { offsetWidth: width, offsetHeight: height } = box;
  const within = (start, size, end) => Math.max(WINDOW_MARGIN, Math.min(start, end - size - WINDOW_MARGIN));
  const fits = (size, end) => (start) => within(start, size, end) === start;
  const beside = [plot.left + x + 14, plot.left + x - 14 - width].find(fits(width, right));
  const clear = [plot.bottom, plot.top - height].find(fits(height, bottom)) ?? plot.bottom;
  const left = beside ?? within(plot.left + x - width / 2, width, right);
  const top = within(beside === undefined ? clear : plot.top, height, bottom);
  box.style = `left: ${left + scrollX}px; top: ${top + scrollY}px; width: ${width + 1}px`;
}
