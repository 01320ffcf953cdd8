// Which charts there are. A panel has a title, a format for its values, and a curve for each run.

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

// RL and offline methods log different things under one name, such as `accuracy`.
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
  if (runs.every(isOffline)) return [...offline, ...heldOut, gradient, metricPanel("lr", "Learning rate"), time];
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
    ...offline,
    time,
  ];
}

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

// Those of the runs' own metrics. A shaped reward's accuracy means nothing, so it is not set beside the others'.
function headlinePanels(runs) {
  const leads = (figure, { mode }, run) => (mode ? figure === run.metric : Object.hasOwn(OFFLINE_FIGURES, figure));
  return heldOutPanels(runs, leads).map((panel) => {
    const fits = (run) => panel.heldOut.figure !== "accuracy" || leads("accuracy", panel.heldOut, run);
    return { ...panel, curve: (run) => (fits(run) ? panel.curve(run) : []) };
  });
}

// All that "Add a metric" can draw.
function everyPanel(runs) {
  const logged = unique(runs.flatMap((run) => [...Object.keys(run.metrics), ...Object.keys(run.nonfinite)])).sort();
  return [...logged.map((name) => metricPanel(name, name, { about: "as logged" })), ...heldOutPanels(runs, () => true)];
}
