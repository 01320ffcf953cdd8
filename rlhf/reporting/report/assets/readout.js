// A chart's values at one step, by pointer or by keyboard. It is HTML, since the canvas has no room for many runs.

const MARGIN = 8;

// `read(step)` gives a title and rows of {colour, label, value, remark, y}.
function attachReadout(chart, steps, read) {
  const { canvas } = chart;
  const cursor = element("div", { className: "cursor" });
  let place = steps.length - 1;

  function show(at) {
    place = at;
    const { title, rows } = read(steps[at]);
    const [x, { top, height }] = [chart.scales.x.getPixelForValue(steps[at]), chart.chartArea];
    const dot = ({ colour, y }) =>
      element("i", { style: `background: ${colour}; top: ${chart.scales.y.getPixelForValue(y) - top}px` });
    document.querySelector(".cursor")?.remove();
    cursor.style = `left: ${x}px; top: ${top}px; height: ${height}px`;
    fill(cursor, ...rows.filter(({ y }) => y !== undefined).map(dot));
    canvas.after(cursor);
    showReadout(title, rows, canvas.getBoundingClientRect(), x);
  }

  canvas.onpointermove = canvas.onpointerdown = ({ offsetX }) => {
    const distances = steps.map((step) => Math.abs(step - chart.scales.x.getValueForPixel(offsetX)));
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

// Beside the cursor where there is room, else under or over the chart, and always inside the window.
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
    if (box.offsetHeight <= bottom - 2 * MARGIN) break;
  }
  const { offsetWidth: width, offsetHeight: height } = box;
  const within = (start, size, end) => Math.max(MARGIN, Math.min(start, end - size - MARGIN));
  const fits = (size, end) => (start) => within(start, size, end) === start;
  const beside = [plot.left + x + 14, plot.left + x - 14 - width].find(fits(width, right));
  const clear = [plot.bottom, plot.top - height].find(fits(height, bottom)) ?? plot.bottom;
  const left = beside ?? within(plot.left + x - width / 2, width, right);
  const top = within(beside === undefined ? clear : plot.top, height, bottom);
  box.style = `left: ${left + scrollX}px; top: ${top + scrollY}px; width: ${width + 1}px`;
}
