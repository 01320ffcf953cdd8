// From logged values to curves. A curve is a list of points {x, y}, and may have a band {low, high} around them.
// A series is what has one colour: one run, or a family of runs that differ only in their seed.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const unique = (values) => [...new Set(values)];

function metricCurve(run, name) {
  const values = Object.hasOwn(run.metrics, name) ? run.metrics[name] : [];
  return values.map((y, index) => ({ x: run.steps[index], y })).filter((point) => point.y !== null);
}

// SFT, reward models and DPO sample nothing, so their recipes have no rollouts.
const isOffline = (run) => "train.batch_size" in run.recipe;
const isMultiTurn = (run) =>
  metricCurve(run, "turns/mean").some(({ y }) => y > 1) || metricCurve(run, "tools/calls").some(({ y }) => y > 0);
const isTrained = (run) => run.evaluatedModel === null;
const lastStepOf = (run) => run.steps.at(-1) ?? 0;

function heldOutCurve(run, { set, mode, figure }) {
  return run.evaluations
    .filter((entry) => entry.set === set && entry.mode === mode && Object.hasOwn(entry.figures, figure))
    .map(({ step, figures, intervals }) => ({
      x: step,
      y: figures[figure],
      ...(Object.hasOwn(intervals, figure) && { low: intervals[figure][0], high: intervals[figure][1] }),
    }));
}

// A seed that is behind the others must not be averaged with their later steps.
function atCommonSteps(allCurves) {
  const curves = allCurves.filter((curve) => curve.length);
  const steps = curves.map((curve) => new Set(curve.map(({ x }) => x)));
  return curves.map((curve) => curve.filter(({ x }) => steps.every((own) => own.has(x))));
}

// The mean of the steps around each point. The window is centred, so the curve does not lag.
function smoothed(curve, steps) {
  const reach = (steps - 1) / 2;
  return curve.map(({ x, y: raw }, index) => {
    const near = curve.slice(Math.max(0, index - reach), index + reach + 1);
    return { x, raw, y: mean(near.filter((point) => Math.abs(point.x - x) <= reach).map((point) => point.y)) };
  });
}

// At each step, the mean and the range of the curves that have it.
function averaged(curves) {
  if (curves.length === 1) return curves[0];
  const values = new Map();
  for (const { x, y } of curves.flat()) values.set(x, [...(values.get(x) ?? []), y]);
  return [...values]
    .map(([x, ys]) => ({ x, y: mean(ys), low: Math.min(...ys), high: Math.max(...ys), runs: ys.length }))
    .sort((a, b) => a.x - b.x);
}

// `members` are all its runs, and `runs` those that are not hidden.
function seriesOf(report, overSeeds, hidden) {
  const all = report.families.flatMap(({ name, runs }, family) => {
    const [colours, members] = [coloursOf(report, family), runs.map((index) => report.runs[index])];
    if (overSeeds) return [{ name, members, colour: colours.family }];
    return members.map((run, seed) => ({ name: run.name, members: [run], colour: colours.seeds[seed] }));
  });
  const labels = shortened(all.map(({ name }) => name));
  return all.map((one, at) => ({
    ...one,
    label: labels[at],
    runs: one.members.filter(({ name }) => !hidden.includes(name)),
  }));
}

// Long names lose the words that they all begin with.
function shortened(names) {
  if (names.length < 2 || names.every((name) => name.length <= 28)) return names;
  const words = names.map((name) => name.split(/(?<=[-_/ ])/));
  const shared = words[0].findIndex((word, at) => words.some((own) => own[at] !== word || own.length === at + 1));
  return words.map((own) => (shared > 0 ? "…" : "") + own.slice(shared).join(""));
}
