// The page's two tables: the summary, and the recipes. A family's figures are of steps that all its runs have.

function drawSummary(report, allSeries) {
  const panels = headlinePanels(report.runs);
  const heldOut = panels.map((panel) => ({
    title: panel.title,
    about: panel.about,
    className: "headline",
    cell: (runs) => [...heldOutCell(runs, panel), caveatView(runs, panel)],
  }));
  const votes = panels
    .map((panel) => ({ panel, figures: voteFigures(report.runs, panel) }))
    .filter(({ figures }) => figures.length)
    .map(({ panel, figures }) => ({
      title: `Held-out ${figures.join(", ")}`,
      about: panel.about,
      className: figures.length > 1 ? "headline votes" : "headline",
      cell: (runs) => votesCell(runs, panel, figures),
    }));
  const training = [
    ...[
      { title: "Training reward", metric: "reward/mean", has: (run) => isTrained(run) && !isOffline(run) },
      { title: "Training loss", metric: "loss", has: isOffline },
    ]
      .filter(({ has }) => report.runs.some(has))
      .map(({ title, metric, has }) => ({
        title,
        about: "first → last tenth",
        cell: (runs) => trainingCell(runs.filter(has), metric),
      })),
    { title: "Steps", cell: progressCell },
    { title: "Time in steps", cell: timeCell },
  ];
  const columns = [...heldOut, ...votes, ...(report.runs.some(isTrained) ? training : [])];
  const heading = ({ title, about }) => element("th", {}, title, about && note(about));
  const row = ({ name, label, colour, members, runs }) => {
    const shown = runs.length ? runs : members;
    const seeds = shown.length < members.length ? `${shown.length} of ${members.length}` : members.length;
    const cell = ({ title, about, className = "", cell }) => {
      const node = element("td", { className }, ...cell(shown));
      node.dataset.title = className.includes("headline") ? `${title} (${about})` : title;
      return node;
    };
    const about = members.length > 1 ? `${seeds} runs` : members[0].evaluatedModel;
    const first = element("td", { className: "name", title: name }, swatch(colour), label, about && note(about));
    return element("tr", { className: runs.length ? "" : "off" }, first, ...columns.map(cell));
  };
  byId("summary").className = report.runs.length === 1 ? "single" : "";
  const [{ name, label }] = allSeries;
  const prefix = name !== label && note(`${name.slice(0, 1 - label.length)}…`);
  const head = element("tr", {}, element("th", { className: "name" }, "Run", prefix), ...columns.map(heading));
  fill(byId("summary"), head, ...allSeries.map(row));
}

const valueView = (...parts) => element("span", { className: "value" }, ...parts);
const changeView = (first, last, format) =>
  valueView(first && `${format(first.y)} → `, element("b", {}, format(last.y)));
const someOf = (curves, runs) => curves.length < runs.length && `${curves.length} of ${runs.length} runs`;

function heldOutCell(runs, panel) {
  const format = isShare(panel.heldOut.figure) ? percent : rounded;
  const curves = atCommonSteps(runs.map(panel.curve));
  const points = averaged(curves);
  if (!points.length) return [note(curves.length ? "no step in common" : "–")];
  const [first, last] = [points.length > 1 && points[0], points.at(-1)];
  const facts = joined(rangeText(last, curves.length, format), someOf(curves, runs));
  const isBehind = runs.some((run) => lastStepOf(run) > last.x);
  if (isBehind && runs.every((run) => last.x <= startOf(run))) {
    const why = runs.some((run) => panel.curve(run).length > 1) ? "no later step in common" : "not evaluated since";
    return [valueView(format(last.y), note(` at step ${last.x}`)), facts && note(facts), warning(why)];
  }
  const steps = first ? `step ${first.x} → ${last.x}` : `step ${last.x}`;
  const isWhole = !isBehind && first?.x === 0;
  return [
    changeView(first, last, format),
    facts && note(facts),
    !isWhole && runs.every(isTrained) && (isBehind ? warning : note)(steps),
  ];
}

// Returns a warning of what was unscored or dropped in each run's newest evaluation.
function caveatView(runs, { heldOut: { set, mode } }) {
  const newest = runs.map((run) => run.evaluations.findLast((entry) => entry.set === set && entry.mode === mode));
  const caveats = unique(newest.map((entry) => entry?.caveat).filter(Boolean));
  return caveats.length && warning(caveats.join("; "));
}

// Returns the names of pass@K and maj@K at the largest K. They count right answers, so only accuracy panels have them.
function voteFigures(runs, panel) {
  const { set, mode, figure } = panel.heldOut;
  const entries = runs.flatMap((run) => (figure === "accuracy" && panel.curve(run).length ? run.evaluations : []));
  const names = entries.flatMap((entry) =>
    entry.set === set && entry.mode === mode ? Object.keys(entry.figures) : [],
  );
  return ["pass@", "maj@"].flatMap((kind) => {
    const sizes = unique(names).flatMap((name) => (name.startsWith(kind) ? [name.slice(kind.length)] : []));
    return sizes.length ? [kind + Math.max(...sizes)] : [];
  });
}

// Returns the cell of pass@K and maj@K, taken at the same steps as the accuracy beside it.
function votesCell(runs, panel, figures) {
  const evaluated = runs.filter((run) => panel.curve(run).length);
  const steps = atCommonSteps(evaluated.map(panel.curve))[0]?.map(({ x }) => x) ?? [];
  const end = steps.at(-1) ?? 0;
  const isStale = runs.every((run) => end <= startOf(run)) && runs.some((run) => run.steps.length);
  const lines = figures.flatMap((figure) => {
    const curves = evaluated.map((run) => heldOutCurve(run, { ...panel.heldOut, figure }));
    const at = (step) => ({ y: mean(curves.map((curve) => curve.find(({ x }) => x === step)?.y)) });
    const [first, last] = [steps[0], steps.at(-1)].map(at);
    if (isStale || Number.isNaN(last.y)) return [];
    const line = changeView(steps.length > 1 && !Number.isNaN(first.y) && first, last, percent);
    if (figures.length > 1) line.prepend(note(`${figure} `));
    return [line];
  });
  return lines.length ? lines : [note("–")];
}

function trainingCell(runs, metric) {
  const curves = atCommonSteps(runs.map((run) => metricCurve(run, metric)));
  if (!curves[0]?.length) return [note("–")];
  const count = Math.ceil(curves[0].length / 10);
  const tenth = (start, end) =>
    averaged(curves.map((curve) => [{ x: 0, y: mean(curve.slice(start, end).map(({ y }) => y)) }]))[0];
  const last = tenth(-count);
  const facts = joined(rangeText(last, curves.length, rounded), someOf(curves, runs));
  return [changeView(curves[0].length > 1 && tenth(0, count), last, rounded), facts && note(facts), upTo(curves, runs)];
}

function timeCell(runs) {
  if (!runs.some(isTrained)) return [note("–")];
  const curves = atCommonSteps(runs.map((run) => metricCurve(run, "time/step")));
  const seconds = curves.length ? mean(curves.map((curve) => sum(curve.map(({ y }) => y)))) : 0;
  return [valueView(duration(seconds)), upTo(curves, runs)];
}

function upTo(curves, runs) {
  const step = curves[0]?.at(-1)?.x;
  return runs.length > 1 && runs.some((run) => lastStepOf(run) > step) && warning(`up to step ${step}`);
}

function progressCell(runs) {
  if (!runs.some(isTrained)) return [note("–")];
  const span = (values, format) => unique([Math.min(...values), Math.max(...values)].map(format)).join("–");
  const [done, planned] = [runs.map(lastStepOf), Number(runs[0].recipe["train.steps"])];
  const epochs = runs.flatMap((run) => [...metricCurve(run, "epoch"), ...metricCurve(run, "data/epoch")].slice(-1));
  const plannedEpochs = Number(runs[0].recipe["train.epochs"]);
  const ofEpochs = plannedEpochs && !planned ? ` of ${plain(plannedEpochs)}` : "";
  const forks = runs.filter((run) => startOf(run) && (run.recipe["train.fork_from"] ?? "null") !== "null");
  const skipped = sum(runs.map((run) => run.nonfinite.grad_norm?.length ?? 0));
  return [
    valueView(span(done, plain), Math.min(...done) < planned && note(` of ${plain(planned)}, unfinished`)),
    epochs.length &&
      note(
        `epoch ${span(
          epochs.map(({ y }) => y),
          rounded,
        )}${ofEpochs}`,
      ),
    forks.length && note(`forked at step ${span(forks.map(startOf), plain)}`),
    bestView(runs),
    changesView(runs),
    skipped && warning(`gradient not finite in ${counted(skipped, "step")}`),
  ];
}

// Returns a note of the keys that changed at a resume. The Recipe section has their values.
function changesView(runs) {
  const changes = unique(runs.flatMap((run) => run.changes).map(({ key, step }) => `${key} after step ${step - 1}`));
  return changes.length && note(`changed: ${changes.length > 3 ? counted(changes.length, "key") : changes.join(", ")}`);
}

function bestView(runs) {
  const kept = runs.flatMap((run) => run.best ?? []);
  if (!kept.length) return null;
  const [{ metric, value }] = kept;
  const figure = runs.length === 1 && value !== null ? ` (${(isShare(metric) ? percent : rounded)(value)})` : "";
  return element("span", { className: "note best" }, `best: step ${kept.map(({ step }) => step).join(", ")}${figure}`);
}

// Draws the Recipe section: the keys in which the runs differ, and those that they share.
function drawRecipes(report, allSeries) {
  const values = (runs, key) => unique(runs.map((run) => run.recipe[key] ?? "–")).join(", ");
  const names = allSeries.map(({ label, colour }) => [swatch(colour), label]);
  const keys = report.differing;
  const byKey = keys.map((key) => [key, ...allSeries.map(({ members }) => values(members, key))]);
  const bySeries = allSeries.map(({ members }, at) => [names[at], ...keys.map((key) => values(members, key))]);
  // Whichever is more numerous, series or keys, becomes the rows.
  const [head, rows] =
    allSeries.length > Math.max(4, keys.length)
      ? [["Run", ...keys], bySeries]
      : [["Keys that differ", ...names], byKey];
  fill(byId("differences"), ...(keys.length ? [tableRow("th", head), ...rows.map((row) => tableRow("td", row))] : []));

  const shared = Object.entries(report.runs[0].recipe).filter(([key, value]) =>
    report.runs.every((run) => run.recipe[key] === value),
  );
  const title = report.runs.length === 1 ? "All keys" : `Keys that are the same${keys.length ? "" : "; none differs"}`;
  byId("shared-title").textContent = `${title} (${shared.length})`;
  byId("shared").replaceChildren(
    ...shared.map(([key, value]) => element("div", {}, element("dt", {}, key), element("dd", {}, value))),
  );
}
