// Where a step's time went: a bar and its figures for each series.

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
