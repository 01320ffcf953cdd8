// The Curves section: its controls (runs, averaging, smoothing, added metrics), its charts and the time by phase.

const SMOOTHINGS = [1, 3, 5, 11, 25, 51, 101];
const SERIES_KEYS = ["average", "hide"];
const changeCurves = (changes) => address.set({ at: null, ...changes });
const hasSeeds = (report) => report.families.length < report.runs.length;
const isAveraged = (report) =>
  hasSeeds(report) && (address.get("average") ?? (report.families.length > 1 ? "1" : "0")) === "1";
const chosenSeries = (report) => seriesOf(report, isAveraged(report), address.all("hide"));

// Sets up the controls above the charts, and returns a function that draws the whole section.
function startCurves(report) {
  const axis = axisOf(report.runs);
  const standard = standardPanels(report.runs);
  const further = everyPanel(report.runs).filter(({ metric }) => !standard.some((panel) => panel.metric === metric));
  const smoothings = SMOOTHINGS.map((steps) => [steps, steps > 1 ? `${steps} steps` : "none"]);
  const usual = SMOOTHINGS.findLast((steps) => steps <= (axis.lastStep - axis.firstStep) / 80) ?? 1;
  byId("averaging").hidden = !hasSeeds(report);
  byId("average").onchange = ({ target }) => changeCurves({ average: Number(target.checked) });
  byId("smoothing").onchange = ({ target }) => changeCurves({ smooth: target.value });
  startAdding(byId("more"), byId("add"));

  return () => {
    const [allSeries, names] = [chosenSeries(report), unique(address.all("add"))];
    const series = allSeries.filter(({ runs }) => runs.length);
    const smoothing = offer(byId("smoothing"), smoothings, address.get("smooth"), usual);
    const added = names.flatMap((name) => further.filter(({ metric }) => metric === name));
    const others = further.filter((panel) => !added.includes(panel)).map(({ metric }) => [metric, metric]);
    offer(byId("more"), [["", "Add a metric…"], ...others], "");
    byId("add").hidden = true;
    byId("average").checked = isAveraged(report);
    fillKeepingFocus(byId("legend"), ...(report.runs.length > 1 ? allSeries.map(legendButton) : []));
    byId("curve-tools").classList.toggle("sticks", byId("curve-tools").offsetHeight < 130);

    const panels = [...standard, ...added.map((panel) => ({ ...panel, added: true }))];
    const onRemove = ({ metric }) => {
      changeCurves({ add: names.filter((name) => name !== metric) });
      byId("more").focus({ preventScroll: true });
    };
    const view = { series, axis, smoothing, onRemove, lastFigure: phaseFigure(series) };
    const unlogged = drawCharts(byId("charts"), panels, view).map(({ title, advice }) =>
      advice ? `${title} (${advice})` : title,
    );
    const absent = unlogged.length ? `Not logged: ${unlogged.join(", ")}.` : "";
    byId("unlogged").textContent = series.length ? absent : "No run is selected.";
  };
}

function legendButton({ name, label, colour, members, runs }) {
  const own = members.map((run) => run.name);
  const others = address.all("hide").filter((hidden) => !own.includes(hidden));
  const onclick = () => changeCurves({ hide: runs.length ? [...others, ...own] : others });
  return element(
    "button",
    { className: "control", ariaPressed: String(runs.length > 0), title: `Show or hide ${name}`, onclick },
    swatch(colour),
    label,
    runs.length > 0 && runs.length < members.length && note(` · ${runs.length} of ${members.length} runs`),
  );
}

// Sets up "Add a metric". A closed select changes at every arrow key and letter, so those only browse the options;
// Enter, the button or a click adds the chart.
function startAdding(select, button) {
  let isBrowsing = false;
  function add() {
    if (!select.value) return;
    changeCurves({ add: [...address.all("add"), select.value] });
    select.focus({ preventScroll: true });
    [...byId("charts").querySelectorAll("figure:has(.remove)")].at(-1).scrollIntoView({ block: "nearest" });
  }
  select.onkeydown = (event) => {
    isBrowsing = event.key !== "Enter";
    if (isBrowsing || !select.value) return;
    event.preventDefault();
    add();
  };
  select.onkeyup = select.onpointerdown = select.onblur = () => void (isBrowsing = false);
  select.onchange = () => (isBrowsing ? (button.hidden = !select.value) : add());
  button.onclick = add;
}

// Draws a chart for each panel, with the series and the smoothing in `view`. Returns the panels that no run has logged.
function drawCharts(container, panels, view) {
  hideReadout();
  const plots = panels.map((panel) => plotOf(panel, view)).filter(({ panel, steps }) => steps.length || panel.added);
  const figures = plots.map((plot) => figure(plot, view.onRemove));
  fill(container, ...figures, view.lastFigure);
  plots.forEach((plot, at) => {
    if (!plot.steps.length) return;
    const chart = new LineChart(figures[at].querySelector("canvas"), chartOptions(plot, view.axis));
    attachReadout(chart, plot.steps, (step) => readPlot(plot, step));
  });
  return panels.filter((panel) => !plots.some((plot) => plot.panel === panel));
}

// Returns a panel's lines. Each has its points, the steps at which it was not finite, and the point of the best step.
function plotOf(panel, view) {
  const smoothing = panel.heldOut ? 1 : view.smoothing;
  const lines = view.series.map((series) => {
    const curves = series.runs.map((run) => panel.curve(run, series));
    const points = averaged(smoothing > 1 ? curves.map((curve) => smoothed(curve, smoothing)) : curves);
    const broken = series.runs.flatMap(({ nonfinite }) =>
      Object.hasOwn(nonfinite, panel.metric) ? nonfinite[panel.metric] : [],
    );
    const kept = panel.heldOut && series.runs.length === 1 && series.runs[0].best;
    return { ...series, points, broken, best: kept && points.find(({ x }) => x === kept.step) };
  });
  const steps = unique(lines.flatMap(({ points, broken }) => [...points.map(({ x }) => x), ...broken]));
  return { panel, smoothing, lines, steps: steps.sort((a, b) => a - b) };
}

function figure({ panel, smoothing, lines, steps }, onRemove) {
  const banded = lines.filter(({ points }) => points.some((point) => "low" in point));
  const kinds = banded.map(({ runs }) => (runs.length > 1 ? "range of seeds" : "95% CI"));
  const band = hasBands(lines) && unique(kinds).join(" or ");
  const broken = unique(lines.flatMap((line) => line.broken)).sort((a, b) => a - b);
  const where = broken.length > 3 ? counted(broken.length, "step") : `step ${broken.join(", ")}`;
  const about = joined(panel.about, band, smoothing > 1 && "smoothed");
  const ring = lines.some(({ best }) => best) && element("span", { className: "best" }, "best");
  const canvas = { role: "application", tabIndex: 0, ariaLabel: `${panel.title}. The arrow keys read its values.` };
  const remove = { className: "remove", ariaLabel: `Remove ${panel.title}`, onclick: () => onRemove(panel) };
  return element(
    "figure",
    { className: "card" },
    element("h3", {}, panel.title),
    element("p", { className: "note" }, about, ring, broken.length && warning(`✕ not finite at ${where}`)),
    panel.added && element("button", remove, "×"),
    element("div", { className: "plot" }, steps.length ? element("canvas", canvas) : note("Not logged.", "p")),
  );
}

// More than six bands would hide the lines, so then only the readout gives the ranges.
const hasBands = (lines) => lines.filter(({ points }) => points.length).length <= 6;

function chartOptions({ panel: { min, format }, lines, smoothing }, axis) {
  const datasets = lines.flatMap((line) => datasetsOf(line, smoothing > 1 && lines.length <= 3, hasBands(lines)));
  return { datasets, ...axis, min, format, decorate: (chart) => drawMarks(chart, lines) };
}

// Returns a series' line, followed by the two edges of its band or else by its values before smoothing.
function datasetsOf({ colour, points }, withRaw, withBand) {
  if (!points.length) return [];
  const line = { data: points, colour, width: 1.75, hasDots: points.length <= 24 };
  const banded = points.filter((point) => "low" in point);
  if (!banded.length) {
    if (!withRaw) return [line];
    return [line, { data: points.map(({ x, raw }) => ({ x, y: raw })), colour: faded(colour, 20), width: 1 }];
  }
  if (!withBand) return [line];
  // A band around a single point would have no width.
  const sides = banded.length > 1 ? banded : [-0.2, 0.2].map((shift) => ({ ...banded[0], x: banded[0].x + shift }));
  const [low, high] = ["low", "high"].map((side) => sides.map((point) => ({ x: point.x, y: point[side] })));
  return [line, { data: low }, { data: high, fillDownTo: low, colour: faded(colour, 15) }];
}

// Draws a ring around the best step, and a cross on a dashed rule at each step whose value was not finite.
function drawMarks(chart, lines) {
  const { top, bottom } = chart.area;
  for (const { best, broken, colour } of lines) {
    if (best) chart.stroke(circlePath(chart.xOf(best.x), chart.yOf(best.y), 6), colour, 1.5);
    for (const x of broken.map((step) => chart.xOf(step))) {
      chart.stroke(`M${x} ${top + 6}V${bottom}`, themed("warning"), 1, [2, 3]);
      chart.stroke(`M${x - 4} ${top - 4}l8 8m0 -8l-8 8`, themed("warning"), 2);
    }
  }
}

// Returns the readout's title and rows for one step of a plot.
function readPlot({ panel: { format }, smoothing, lines }, step) {
  const rows = lines.flatMap(({ label, colour, runs, points, broken, best }) => {
    const [point, isBroken] = [points.find(({ x }) => x === step), broken.includes(step)];
    if (!point) return isBroken ? [{ label, colour, value: "not finite" }] : [];
    const remark = joined(
      rangeText(point, runs.length, format),
      point.runs < runs.length && `${point.runs} of ${runs.length} runs`,
      "raw" in point && `raw ${format(point.raw)}`,
      point === best && "best",
      isBroken && "one was not finite",
    );
    return [{ label, colour, value: format(point.y), remark, y: point.y }];
  });
  return { title: joined(`Step ${step}`, smoothing > 1 && `smoothed over ${smoothing} steps`), rows };
}

// The time by phase: a stacked bar of the mean seconds per step, for each series.

const PHASES = ["generate", "reward", "train", "sync", "other"];

function secondsByPhase({ runs }) {
  const seconds = (phase) => runs.flatMap((run) => metricCurve(run, `time/${phase}`)).map(({ y }) => y);
  const steps = seconds("step");
  const timed = PHASES.slice(0, -1).map((phase) => sum(seconds(phase)) / steps.length);
  return steps.length ? [...timed, Math.max(0, mean(steps) - sum(timed))] : null;
}

function phaseFigure(allSeries) {
  const rows = allSeries
    .filter(({ runs }) => !runs.every(isOffline))
    .map((series) => ({ ...series, seconds: secondsByPhase(series) }))
    .filter(({ seconds }) => seconds);
  if (!rows.length) return null;
  const longest = Math.max(...rows.map(({ seconds }) => sum(seconds)));
  const key = (phase) => element("span", { className: "note key" }, swatch(`var(--${phase})`), phase);
  const part = (own, at) =>
    element("i", { style: `width: ${(100 * own) / longest}%; background: var(--${PHASES[at]})` });
  const cell = (own, at) =>
    element("span", { className: "phase" }, key(PHASES[at]), element("b", {}, rounded(Number(own.toFixed(2)))));
  const row = ({ label, colour, seconds }) =>
    element(
      "div",
      { className: "phase-row" },
      allSeries.length > 1 && element("span", { className: "name" }, swatch(colour), label),
      element("span", { className: "bar" }, ...seconds.map(part)),
      ...seconds.map(cell),
    );
  const head = element("div", { className: "phase-row head", ariaHidden: "true" }, ...PHASES.map(key));
  return element(
    "figure",
    { id: "phases", className: `card ${rows.length > 1 ? "several" : ""} ${rows.length > 6 ? "many" : ""}` },
    element("h3", {}, "Where the time went"),
    note("mean seconds per step", "p"),
    element("div", {}, head, ...rows.map(row)),
  );
}
