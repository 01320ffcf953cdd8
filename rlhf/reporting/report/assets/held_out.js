// The held-out responses: a list of prompts, and the chosen one's answers before and after, side by side.

const HELD_KEYS = ["run", "set", "mode", "before", "after", "kind", "search"].map((key) => `held.${key}`);

function startHeldOut(runs) {
  const change = (changes, gesture) => address.set({ at: "held-out", "held.row": null, ...changes }, gesture);
  let view;
  const browser = startBrowser(byId("held-list"), byId("held"), {
    entry: (item) => promptEntry(item, view),
    detail: (item) => comparisonView(item, view),
    onChoose: (key, gesture) => change({ "held.row": key }, gesture),
  });
  byId("held-set").onchange = ({ target }) => change({ "held.set": target.value });
  // Choosing another run keeps the prompt selected, and clears any filter that would hide it there.
  byId("held-run").onchange = ({ target }) => {
    const [row, gesture] = [browser.key(), Symbol()];
    change({ "held.run": target.value, "held.row": row }, gesture);
    if (browser.key() !== row && promptsAt(view).some(({ key }) => key === row)) {
      change({ "held.kind": null, "held.search": null, "held.row": row }, gesture);
    }
  };
  // These controls keep the prompt selected, so that it can be followed through the run.
  for (const key of ["mode", "before", "after"]) {
    byId(`held-${key}`).onchange = ({ target }) => change({ [`held.${key}`]: target.value, "held.row": browser.key() });
  }
  byId("held-search").oninput = ({ target }) => change({ "held.search": target.value || null }, "held.search");

  address.watch("held-out", HELD_KEYS, () => {
    view = chooseHeldOut(runs);
    const kinds = kindsOfPrompt(view);
    const kind = kinds.find(({ key }) => key === address.get("held.kind")) ?? kinds[0];
    const search = showSearch(byId("held-search"), address.get("held.search"));
    const shownResponses = ({ old, now }) => [...(old?.responses ?? []), ...now.responses];
    const held = promptsAt(view).filter(kind.has).sort(kind.order);
    const found = held.filter((item) => !search || searchable(textOf(item, shownResponses(item))).includes(search));
    const tab = (one) =>
      element(
        "button",
        { ariaPressed: String(one === kind), onclick: () => change({ "held.kind": one.key }) },
        `${one.label} `,
        element("b", { className: one.total ? one.key : "" }, plain(one.total)),
      );
    fillKeepingFocus(byId("held-kinds"), ...kinds.map(tab));
    byId("held-note").textContent = describeHeldOut(view);
    byId("held-count").textContent = joined(
      search && `${plain(found.length)} found`,
      held.length < kind.total && `${plain(held.length)} of ${plain(kind.total)} are in the page`,
      found.length > 1 && kind.ordered,
    );
    byId("held-browser").classList.toggle("empty", !found.length);
    browser.list(found, address.get("held.row"));
    if (!found.length) fill(byId("held"), note("No such prompt is in the page.", "p"));
  });
  address.watch("held.row", ["held.row"], () => browser.choose(address.get("held.row")));
}

// Sets the controls from the address, and returns what they choose. `before` is undefined at the first evaluation.
function chooseHeldOut(runs) {
  const pick = (key, options, otherwise) => offer(byId(`held-${key}`), options, address.get(`held.${key}`), otherwise);
  const run = offerRuns(byId("held-run"), runs, address.get("held.run"));
  const name = pick(
    "set",
    run.heldOut.sets.map(({ name }) => [name, name]),
  );
  const set = run.heldOut.sets.find((one) => one.name === name);
  const mode = pick(
    "mode",
    Object.keys(set.modes).map((mode) => [mode, mode === "greedy" ? "Greedy" : "Sampled"]),
  );
  const steps = set.steps.map((step) => [step, `step ${step}${step === run.best?.step ? " (best)" : ""}`]);
  const after = pick("after", steps, set.steps.at(-1));
  const before = pick(
    "before",
    steps.filter(([step]) => step < after),
  );
  for (const key of ["run", "set", "mode"]) byId(`held-${key}`).hidden = byId(`held-${key}`).length === 1;
  byId("held-pair").hidden = before === undefined;
  byId("held-at").hidden = !isTrained(run);
  byId("held-at").firstChild.data = before === undefined ? "At " : "After ";
  const totals = { ...set.modes[mode][after], ...set.modes[mode][`${before}-${after}`] };
  return { run, set, mode, before, after, totals, isAccuracy: run.metric === "accuracy" };
}

function promptsAt({ set, mode, before, after }) {
  return set.prompts
    .map((prompt, at) => {
      const [old, now] = [before, after].map((step) => prompt.answers[`${mode} ${step}`]);
      const change = [old, now].every((answer) => typeof answer?.score === "number") ? now.score - old.score : 0;
      const key = set.prompts[at - 1]?.row === prompt.row ? `${prompt.row}.${at}` : String(prompt.row);
      return { ...prompt, key, old, now, change };
    })
    .filter(({ now }) => now);
}

// Returns the list's tabs, each with its filter and order. Their totals count the whole set, not only the sample.
function kindsOfPrompt({ totals, isAccuracy, before }) {
  const rank = ({ now }) => now.score ?? Number.MAX_VALUE;
  const lowest = {
    order: (a, b) => rank(a) - rank(b) || a.change - b.change,
    ordered: isAccuracy ? "failures first" : "lowest first",
  };
  const largest = { order: (a, b) => Math.abs(b.change) - Math.abs(a.change), ordered: "largest change first" };
  const isLow = ({ now }) => now.score !== null && now.score < totals.bar;
  return [
    { key: "all", label: "All", has: () => true, ...lowest },
    { key: "low", label: isAccuracy ? "Failed" : "Below the mean", has: isLow, ...lowest },
    before !== undefined && { key: "worse", label: "Got worse", has: ({ change }) => change < 0, ...largest },
    before !== undefined && { key: "better", label: "Got better", has: ({ change }) => change > 0, ...largest },
    totals.unscored && { key: "unscored", label: "Unscored", has: ({ now }) => now.score === null },
  ]
    .filter(Boolean)
    .map((kind) => ({ order: () => 0, ...kind, total: totals[kind.key] }));
}

function describeHeldOut({ run, set, isAccuracy }) {
  const [prompts, steps] = [counted(set.total, "prompt"), counted(run.heldOut.evaluated, "evaluation")];
  const [allPrompts, allSteps] = [set.prompts.length === set.total, set.steps.length === run.heldOut.evaluated];
  const scoring = isAccuracy ? "" : ` Prompts are compared by their mean ${run.metric}.`;
  if (allPrompts && allSteps) return `All of ${set.name}: ${prompts} at ${steps}.${scoring}`;
  const ofPrompts = allPrompts ? `all ${prompts}` : `${plain(set.prompts.length)} of ${prompts}`;
  const ofSteps = allSteps ? steps : `${set.steps.length} of ${steps}`;
  const why = allPrompts ? "" : " It favours prompts that got worse or score low; the counts are of all prompts.";
  return `A sample of ${set.name}: ${ofPrompts}, at ${ofSteps}.${why} The rest are in eval_samples.jsonl.${scoring}`;
}

function scoreText(answer, { isAccuracy }) {
  if (!answer || answer.score === null) return answer ? "unscored" : "not asked";
  if (!isAccuracy) return plain(answer.score);
  return answer.count > 1 ? `${percent(answer.score)} Correct` : answer.score ? "Correct" : "Incorrect";
}

function promptEntry(item, view) {
  const { row, old, now, change } = item;
  const [direction, arrow] = change < 0 ? ["worse", "▼ "] : change > 0 ? ["better", "▲ "] : ["", ""];
  const [from, to] = [old, now].map((answer) => scoreText(answer, view));
  const scores = old && from !== to ? `${from.replace("% Correct", "%")} → ${to}` : to;
  const score = element("span", { className: `score ${direction}` }, arrow + scores);
  return [excerptOf(item, `Row ${row}`), element("span", { className: "marks" }, note(`Row ${row}`), score)];
}

function comparisonView(item, view) {
  const { run, before, after, isAccuracy } = view;
  const named = (answer) => !isAccuracy && typeof answer?.score === "number";
  const score = (answer) => (named(answer) ? `${run.metric} ` : "") + scoreText(answer, view);
  const side = (title, step, answer) =>
    element(
      "div",
      { className: "side" },
      element("h3", {}, title, note(` · ${joined(isTrained(run) && `step ${step}`, score(answer))}`)),
      answer?.count > answer?.responses.length &&
        note(`The ${answer.responses.length} lowest and highest of ${plain(answer.count)} responses.`, "p"),
      ...(answer?.responses ?? []).map((one) =>
        responseView({ ...one, isHeldOut: true, turns: one.isEpisode ? [] : undefined }, !isAccuracy),
      ),
    );
  const sides =
    before === undefined
      ? [side(item.now.count > 1 ? "Responses" : "Response", after, item.now)]
      : [side("Before", before, item.old), side("After", after, item.now)];
  return [
    element("h3", {}, "Prompt", note(` · ${view.set.name}, row ${item.row}`)),
    ...promptViews(item),
    element("div", { className: "sides" }, ...sides),
  ];
}
