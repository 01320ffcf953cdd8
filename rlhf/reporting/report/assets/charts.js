// The line charts, drawn by Chart.js. A panel says what to draw; the view holds the series and the smoothing.

// Returns the panels that no run has logged.
function drawCharts(panels, view, onRemove) {
  hideReadout();
  Object.values(Chart.instances).forEach((chart) => chart.destroy());
  Chart.defaults.color = themed("muted");
  Chart.defaults.borderColor = themed("line");
  Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, locale: "en" });
  Object.assign(Chart.defaults.font, { family: getComputedStyle(document.body).fontFamily, size: 11 });

  const plots = panels.map((panel) => plotOf(panel, view)).filter(({ panel, steps }) => steps.length || panel.added);
  const figures = plots.map((plot) => figure(plot, onRemove));
  fill(byId("charts"), ...figures, phaseFigure(view.series));
  plots.forEach((plot, at) => {
    if (!plot.steps.length) return;
    const chart = new Chart(figures[at].querySelector("canvas"), lineChart(plot, view.lastStep));
    attachReadout(chart, plot.steps, (step) => readPlot(plot, step));
  });
  return panels.filter((panel) => !plots.some((plot) => plot.panel === panel));
}

// For each series its points, the steps at which the value was not finite, and the step that keep_best kept.
function plotOf(panel, view) {
  const smoothing = panel.heldOut ? 1 : view.smoothing;
  const lines = view.series.map((series) => {
    const curves = series.runs.map(panel.curve);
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

// More bands than this hide the lines. The readout still gives them.
const hasBands = (lines) => lines.filter(({ points }) => points.length).length <= 6;

function lineChart({ panel, lines, smoothing }, lastStep) {
  const datasets = lines.flatMap((line) => datasetsOf(line, smoothing > 1 && lines.length <= 3, hasBands(lines)));
  const flatAtZero = datasets.every(({ data }) => data.every(({ y }) => y === 0));
  const tick = (value) => panel.format(Number(value.toPrecision(12)));
  return {
    type: "line",
    data: { datasets },
    plugins: [{ id: "marks", afterDatasetsDraw: (chart) => drawMarks(chart, lines) }],
    options: {
      parsing: false,
      normalized: true,
      events: [],
      layout: { padding: { top: 4, right: 6 } },
      scales: {
        x: {
          type: "linear",
          min: 0,
          max: lastStep,
          grid: { display: false },
          ticks: { precision: 0, maxTicksLimit: 6, maxRotation: 0, padding: 0 },
          title: { display: true, text: "step", padding: 0 },
        },
        y: {
          min: panel.min,
          suggestedMax: flatAtZero ? 0.01 : undefined,
          border: { display: false },
          ticks: { maxTicksLimit: 6, callback: tick },
        },
      },
      plugins: { legend: { display: false }, tooltip: { enabled: false } },
    },
  };
}

// A series' line and, behind it, its band or else the values before smoothing.
function datasetsOf({ name, colour, points }, withRaw, withBand) {
  if (!points.length) return [];
  const style = { borderColor: colour, backgroundColor: colour, borderWidth: 1.75, borderJoinStyle: "round", clip: 5 };
  const line = { label: name, data: points, pointRadius: points.length <= 24 ? 2 : 0, ...style };
  const behind = { pointRadius: 0, borderWidth: 0, order: 1 };
  const banded = points.filter((point) => "low" in point);
  if (!banded.length) {
    const data = points.map(({ x, raw }) => ({ x, y: raw }));
    return withRaw ? [line, { ...behind, data, borderWidth: 1, borderColor: faded(colour, 20) }] : [line];
  }
  // A band around a single point has no width of its own.
  const sides = banded.length > 1 ? banded : [-0.2, 0.2].map((shift) => ({ ...banded[0], x: banded[0].x + shift }));
  const edge = (side) => ({ ...behind, data: sides.map((point) => ({ x: point.x, y: point[side] })) });
  return withBand ? [line, edge("low"), { ...edge("high"), fill: "-1", backgroundColor: faded(colour, 15) }] : [line];
}

// A ring around the best step, and a cross on a dashed rule where a value was not finite.
function drawMarks({ ctx, scales, chartArea: { top, bottom } }, lines) {
  const stroke = (path, strokeStyle, lineWidth, dash = []) => {
    Object.assign(ctx, { strokeStyle, lineWidth }).setLineDash(dash);
    ctx.stroke(new Path2D(path));
  };
  ctx.save();
  for (const { best, broken, colour } of lines) {
    if (best) {
      const [x, y] = [scales.x.getPixelForValue(best.x), scales.y.getPixelForValue(best.y)];
      stroke(`M${x - 6} ${y}a6 6 0 1 0 12 0a6 6 0 1 0 -12 0`, colour, 1.5);
    }
    for (const x of broken.map((step) => scales.x.getPixelForValue(step))) {
      stroke(`M${x} ${top + 6}V${bottom}`, themed("warning"), 1, [2, 3]);
      stroke(`M${x - 4} ${top - 4}l8 8m0 -8l-8 8`, themed("warning"), 2);
    }
  }
  ctx.restore();
}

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
