// The Sources section: the metrics of each data source of a mix, as a table and as charts.
// It draws either every source of one run or family, or one source in every run.

const SOURCE_KEYS = ["source", "source.run", "source.hide"];
const SOURCE_FIGURES = [
  { name: "reward/mean", title: "Reward", format: plain },
  { name: "accuracy", title: "Accuracy", format: percent, min: 0 },
  { name: "response_len/mean", title: "Length", format: plain, min: 0 },
  { name: "truncated_fraction", title: "Truncated", format: percent, min: 0 },
  { name: "flat_group_fraction", title: "Flat groups", format: percent, min: 0 },
  { name: "entropy", title: "Entropy", format: plain },
  { name: "share", title: "Share of samples", format: percent, min: 0, isZeroIfAbsent: true },
];

// Returns the sources in the order of their first steps, so that each keeps its colour when another joins the mix.
// A name may hold slashes, so it is what lies between `source/` and a known figure.
function sourcesOf(runs) {
  const found = runs.flatMap((run) =>
    Object.entries(run.metrics).flatMap(([metric, values]) => {
      const figure = metric.startsWith("source/") && SOURCE_FIGURES.find(({ name }) => metric.endsWith(`/${name}`));
      if (!figure) return [];
      const name = metric.slice("source/".length, -figure.name.length - 1);
      return [{ name, first: run.steps[values.findIndex((value) => value !== null)] }];
    }),
  );
  return unique(found.sort((a, b) => a.first - b.first).map(({ name }) => name));
}

function sourceCurve(run, source, { name, isZeroIfAbsent }) {
  const metric = `source/${source}/${name}`;
  if (!isZeroIfAbsent || !Object.hasOwn(run.metrics, metric)) return metricCurve(run, metric);
  return run.metrics[metric].map((y, index) => ({ x: run.steps[index], y: y ?? 0 }));
}

// Sets up the section's controls, and returns a function that draws it.
function startSources(report) {
  const change = (changes) => address.set({ at: "sources", ...changes });
  const [sources, axis] = [sourcesOf(report.runs), axisOf(report.runs)];
  // A line crosses the few steps that drew no prompt of its source, but not a time in which the source was off.
  axis.maxGap = Math.max(5, (axis.lastStep - axis.firstStep) / 20);
  byId("source-name").onchange = ({ target }) => change({ source: target.value || null });
  byId("source-run").onchange = ({ target }) => change({ "source.run": target.value });

  return () => {
    const mixes = chosenSeries(report).filter(({ runs }) => sourcesOf(runs).length);
    const names = sources.toSorted().map((name) => [name, name]);
    const source = offer(byId("source-name"), [["", `All ${sources.length} sources`], ...names], address.get("source"));
    const runNames = mixes.map(({ name, label }) => [name, label]);
    const chosen = offer(byId("source-run"), runNames, address.get("source.run"));
    byId("source-run").hidden = Boolean(source) || mixes.length < 2;

    const { runs = [] } = mixes.find(({ name }) => name === chosen) ?? {};
    const ofSource = (name) => ({ source: name, label: name, colour: hue(sources.indexOf(name)), runs });
    const lines = source ? mixes.map((one) => ({ ...one, source })) : sourcesOf(runs).sort().map(ofSource);
    const hidden = source ? [] : address.all("source.hide");
    const toggle = (name) =>
      change({ "source.hide": hidden.includes(name) ? hidden.filter((one) => one !== name) : [...hidden, name] });
    const panels = SOURCE_FIGURES.map((figure) => ({
      ...figure,
      title: `${figure.title} ${source ? "of the source" : "by source"}`,
      about: source,
      curve: (run, series) => sourceCurve(run, series.source, figure),
    }));
    const series = lines.filter((line) => !hidden.includes(line.source));
    drawSourceTable(lines, series, !source && toggle);
    drawCharts(byId("source-charts"), panels, { series, axis, smoothing: Number(byId("smoothing").value) });
    byId("source-note").textContent = mixes.length
      ? "The table has the mean of the last tenth of each curve."
      : "No run with sources is selected.";
  };
}

// Draws the table, which is also the charts' legend. With `onToggle`, a source's name shows or hides its lines.
function drawSourceTable(lines, shown, onToggle) {
  const latest = (line, figure) =>
    line.runs
      .map((run) => sourceCurve(run, line.source, figure))
      .filter((curve) => curve.length)
      .map((curve) => mean(curve.slice(-Math.ceil(curve.length / 10)).map(({ y }) => y)));
  const table = lines.map((line) => SOURCE_FIGURES.map((figure) => latest(line, figure)));
  const isLogged = (_, column) => table.some((row) => row[column].length);
  const row = (line, at) => {
    const name = [swatch(line.colour), line.label];
    const button = { ariaPressed: String(shown.includes(line)), title: "Show or hide" };
    const cells = table[at].map((values, column) => {
      const format = SOURCE_FIGURES[column].format === percent ? percent : rounded;
      return values.length ? format(mean(values)) : "–";
    });
    const first = onToggle ? element("button", { ...button, onclick: () => onToggle(line.source) }, ...name) : name;
    return tableRow("td", [first, ...cells.filter(isLogged)]);
  };
  const titles = SOURCE_FIGURES.filter(isLogged).map(({ title }) => title);
  const head = tableRow("th", [onToggle ? "Source" : "Run", ...titles]);
  fillKeepingFocus(byId("source-table"), ...(lines.length ? [head, ...lines.map(row)] : []));
}
