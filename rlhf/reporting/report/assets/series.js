// The data of the charts: curves, series and their colours, and the panels that say which charts there are.
// A curve is a list of points {x, y}, and may have a band {low, high} around them.
// A series is drawn in one colour. It is one run, or a family of runs that differ only in their seed.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const unique = (values) => [...new Set(values)];

function metricCurve(run, name) {
  const values = Object.hasOwn(run.metrics, name) ? run.metrics[name] : [];
  return values.map((y, index) => ({ x: run.steps[index], y })).filter((point) => point.y !== null);
}

const loggedMetrics = (runs) =>
  unique(runs.flatMap((run) => [...Object.keys(run.metrics), ...Object.keys(run.nonfinite)])).sort();

// SFT, reward models and DPO sample nothing, so their recipes have no rollouts.
const isOffline = (run) => "train.batch_size" in run.recipe;
const isMultiTurn = (run) =>
  metricCurve(run, "turns/mean").some(({ y }) => y > 1) || metricCurve(run, "tools/calls").some(({ y }) => y > 0);
const isTrained = (run) => run.evaluatedModel === null;
// A fork starts at its parent's step, and any other run at 0.
const startOf = (run) => Math.max(0, run.steps.length ? run.steps[0] - 1 : (run.evaluations[0]?.step ?? 0));
const lastStepOf = (run) => run.steps.at(-1) ?? startOf(run);

// Returns the steps at the two ends of the charts' x axis.
function axisOf(runs) {
  const logged = runs.filter((run) => isTrained(run) && (run.steps.length || run.evaluations.length));
  const starts = logged.flatMap((run) => [startOf(run), run.evaluations[0]?.step ?? Infinity]);
  const firstStep = starts.length && runs.every(isTrained) ? Math.min(...starts) : 0;
  return { firstStep, lastStep: Math.max(firstStep + 1, ...runs.map(lastStepOf)) };
}

function heldOutCurve(run, { set, mode, figure }) {
  return run.evaluations
    .filter((entry) => entry.set === set && entry.mode === mode && Object.hasOwn(entry.figures, figure))
    .map(({ step, figures, intervals }) => ({
      x: step,
      y: figures[figure],
      ...(Object.hasOwn(intervals, figure) && { low: intervals[figure][0], high: intervals[figure][1] }),
    }));
}

// Cuts the curves to the steps that all have, so that a seed that is behind is not averaged with others' later steps.
function atCommonSteps(allCurves) {
  const curves = allCurves.filter((curve) => curve.length);
  const steps = curves.map((curve) => new Set(curve.map(({ x }) => x)));
  return curves.map((curve) => curve.filter(({ x }) => steps.every((own) => own.has(x))));
}

// Returns a curve's moving average over `steps` steps. The window is centred, so the result does not lag.
function smoothed(curve, steps) {
  const reach = (steps - 1) / 2;
  return curve.map(({ x, y: raw }, index) => {
    const near = curve.slice(Math.max(0, index - reach), index + reach + 1);
    return { x, raw, y: mean(near.filter((point) => Math.abs(point.x - x) <= reach).map((point) => point.y)) };
  });
}

// Returns one curve with the mean and the range, at each step, of the curves that have that step.
function averaged(curves) {
  if (curves.length === 1) return curves[0];
  const values = new Map();
  for (const { x, y } of curves.flat()) values.set(x, [...(values.get(x) ?? []), y]);
  return [...values]
    .map(([x, ys]) => ({ x, y: mean(ys), low: Math.min(...ys), high: Math.max(...ys), runs: ys.length }))
    .sort((a, b) => a.x - b.x);
}

// Returns one series for each run, or for each family if `overSeeds`. `members` are its runs; `runs` omits the hidden.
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

// Returns labels for `names`. If any name is long, the words that all begin with are cut.
function shortened(names) {
  if (names.length < 2 || names.every((name) => name.length <= 28)) return names;
  const words = names.map((name) => name.split(/(?<=[-_/ ])/));
  const shared = words[0].findIndex((word, at) => words.some((own) => own[at] !== word || own.length === at + 1));
  return words.map((own) => (shared > 0 ? "…" : "") + own.slice(shared).join(""));
}

// Colours. Each run and each family keeps its own, whatever is hidden or averaged.

const faded = (colour, share) => `color-mix(in srgb, ${colour} ${share}%, transparent)`;

function hue(index) {
  const palette = themed("series").split(/\s+/);
  return palette[index] ?? `oklch(${index % 2 ? 0.58 : 0.72} 0.14 ${(index * 137.5) % 360})`;
}

// Returns the colours of a family and of its seeds: shades of the family's, or distinct hues if it is the only one.
function coloursOf(report, family) {
  const { runs } = report.families[family];
  if (runs.length === 1) return { family: hue(family), seeds: [hue(family)] };
  if (report.families.length === 1) return { family: themed("text"), seeds: runs.map((_, seed) => hue(seed)) };
  const shade = (_, seed) => {
    const place = (2 * seed + 1) / runs.length - 1 || 0.12; // from dark to light, and never the family's own
    return `color-mix(in oklab, ${hue(family)}, ${place < 0 ? `black ${-42 * place}` : `white ${58 * place}`}%)`;
  };
  return { family: hue(family), seeds: runs.map(shade) };
}

// Panels. A panel describes one chart: it has a title, a format for its values, and a curve for each run.

const OFFLINE_FIGURES = { loss: "loss", accuracy: "accuracy on pairs", token_accuracy: "token accuracy" };
const isShare = (figure) => /^((token_)?accuracy|(pass|maj)@\d+|truncated_fraction)$/.test(figure);

const metricPanel = (metric, title, more) => ({
  metric,
  title,
  about: metric,
  format: plain,
  curve: (run) => metricCurve(run, metric),
  ...more,
});

// Limits a panel to the runs that pass `has`. RL and offline methods log different things as `accuracy`, for example.
const onlyOf = (has, panel) => ({ ...panel, curve: (run) => (has(run) ? panel.curve(run) : []) });
const hasVerdicts = (run) => !isOffline(run) && run.metric === "accuracy";

function standardPanels(runs) {
  const share = { format: percent, min: 0 };
  const heldOut = headlinePanels(runs);
  const offline = [
    metricPanel("loss", "Loss"),
    metricPanel("token_accuracy", "Token accuracy", { about: "the trained token was the likeliest", ...share }),
    metricPanel("accuracy", "Accuracy on pairs", { about: "the chosen one was ahead", ...share }),
    metricPanel("margin", "Margin", { about: "chosen less rejected reward" }),
    metricPanel("reward/chosen", "Reward of the chosen"),
    metricPanel("reward/rejected", "Reward of the rejected"),
  ]
    .filter(({ metric }) => runs.some((run) => isOffline(run) && metric in run.metrics))
    .map((panel) => onlyOf(isOffline, panel));
  const episodes = [
    metricPanel("turns/mean", "Turns", { about: "mean per episode", min: 0 }),
    metricPanel("tools/error_rate", "Tool errors", { about: "calls that failed", ...share }),
    metricPanel("time/environment_wait/mean", "Wait for the environment", {
      about: "mean seconds per episode",
      min: 0,
    }),
  ].filter(({ metric }) => runs.some((run) => isMultiTurn(run) && metric in run.metrics));
  const gradient = metricPanel("grad_norm", "Gradient norm", { about: "before clipping", min: 0 });
  const time = metricPanel("time/step", "Time per step", { about: "seconds", min: 0 });
  const rate = metricPanel("lr", "Learning rate");
  if (runs.every(isOffline)) return [...offline, ...heldOut, ...customPanels(runs), gradient, rate, time];
  // Under a shaped reward, Correct and Incorrect tell little.
  const isShaped = !runs.some(hasVerdicts);
  const accuracy = metricPanel("accuracy", "Training accuracy", { about: "responses that were right", ...share });
  const lengths = (isShaped ? [""] : ["Correct", "Incorrect"]).map((kind) =>
    metricPanel(`response_len/${kind && `${kind}/`}mean`, `Length of ${kind && `${kind} `}responses`, {
      about: "mean tokens",
    }),
  );
  return [
    metricPanel("reward/mean", "Reward", { about: "mean of the step" }),
    ...(isShaped ? [] : [onlyOf(hasVerdicts, accuracy)]),
    ...heldOut,
    ...lengths,
    ...episodes,
    metricPanel("kl", "KL to the reference", { about: "per token", advice: "set algorithm.log_kl=true" }),
    metricPanel("entropy", "Entropy", { about: "nats per token" }),
    gradient,
    metricPanel("clip_fraction", "Clipping", { about: "tokens whose ratio was clipped", ...share }),
    ...customPanels(runs),
    ...offline,
    time,
  ];
}

// Returns a panel for each metric that a plug-in logs as `custom/NAME`.
const customPanels = (runs) =>
  loggedMetrics(runs)
    .filter((name) => name.startsWith("custom/"))
    .map((name) => metricPanel(name, name.slice("custom/".length)));

function heldOutPanel({ set, mode }, figure) {
  const which = { set, mode, figure };
  const name = figure.replace(/^reward\/(.*)/s, "$1 reward");
  return {
    metric: ["eval", set, mode, figure].filter(Boolean).join("/"),
    title: `Held-out ${mode ? `${name}, ${mode}` : (OFFLINE_FIGURES[figure] ?? figure)}`,
    about: set,
    heldOut: which,
    curve: (run) => heldOutCurve(run, which),
    ...(isShare(figure) ? { format: percent, min: 0 } : { format: plain }),
  };
}

function heldOutPanels(runs, isWanted) {
  const panels = new Map();
  for (const run of runs) {
    for (const entry of run.evaluations) {
      for (const figure of Object.keys(entry.figures).filter((figure) => isWanted(figure, entry, run))) {
        const key = JSON.stringify([entry.set, entry.mode, figure]);
        if (!panels.has(key)) panels.set(key, heldOutPanel(entry, figure));
      }
    }
  }
  return [...panels.values()];
}

// Returns the held-out panels of the runs' headline metrics. A run with a shaped reward is left out of accuracy panels.
function headlinePanels(runs) {
  const leads = (figure, { mode }, run) => (mode ? figure === run.metric : Object.hasOwn(OFFLINE_FIGURES, figure));
  return heldOutPanels(runs, leads).map((panel) => {
    const fits = (run) => panel.heldOut.figure !== "accuracy" || leads("accuracy", panel.heldOut, run);
    return { ...panel, curve: (run) => (fits(run) ? panel.curve(run) : []) };
  });
}

// Returns every panel that "Add a metric" can offer.
function everyPanel(runs) {
  const logged = loggedMetrics(runs).map((name) => metricPanel(name, name, { about: "as logged" }));
  return [...logged, ...heldOutPanels(runs, () => true)];
}
