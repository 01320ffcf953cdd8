// The training groups: a list, and the chosen group's responses with their rewards and reasons.

const scored = (responses) => responses.filter(({ reward }) => reward !== null);
const KINDS = {
  "All groups": () => true,
  "Rewards differ": (all) => unique(scored(all).map(({ reward }) => reward)).length > 1,
  "All Correct": (all) => all.every((response) => outcome(response) === "correct"),
  "None Correct": (all) => scored(all).length > 0 && all.every((response) => outcome(response) !== "correct"),
  "Some truncated": (all) => all.some((response) => response.truncated),
  "Some unscored": (all) => scored(all).length < all.length,
};

function startGroups(runs) {
  const change = (changes, gesture) => address.set({ at: "groups", group: null, ...changes }, gesture);
  const browser = startBrowser(byId("group-list"), byId("group"), {
    entry: groupEntry,
    detail: groupView,
    onChoose: (group, gesture) => change({ group }, gesture),
  });
  for (const key of ["run", "step", "kind"]) {
    byId(`group-${key}`).onchange = ({ target }) => change({ [key]: target.value });
  }
  // A new search covers all steps, until the user chooses one.
  byId("group-search").oninput = ({ target }) =>
    change({ search: target.value || null, ...(!searchable(address.get("search")) && { step: null }) }, "search");
  byId("group-run").hidden = runs.length === 1;

  address.watch("groups", ["run", "step", "kind", "search"], () => {
    const run = offerRuns(byId("group-run"), runs, address.get("run"));
    const search = showSearch(byId("group-search"), address.get("search"));
    const steps = [["all", "All steps"], ...run.sampled.map(({ step }) => [step, `Step ${step}`])];
    const chosen = offer(byId("group-step"), steps, address.get("step"), search ? "all" : steps.at(-1)[0]);
    const kinds = Object.keys(KINDS).map((kind) => [kind, kind]);
    const isOfKind = KINDS[offer(byId("group-kind"), kinds, address.get("kind"))];
    const isShaped = run.metric !== "accuracy";
    const groups = run.sampled
      .filter(({ step }) => chosen === "all" || step === chosen)
      .flatMap(({ step, groups }) => groups.map((group, at) => ({ key: `${step}.${at}`, step, isShaped, ...group })))
      .map((group) => withFlatMarked(group, run.recipe))
      .filter((group) => isOfKind(group.responses))
      .filter((group) => !search || searchable(joined(group.source, textOf(group, group.responses))).includes(search));
    const isPart = search && chosen === "all" && run.sampled.length < run.steps.length;
    const where = isPart ? ` in the page's ${counted(run.sampled.length, "step")}` : "";
    byId("sample-note").textContent = describeSample(run);
    byId("group-count").textContent = counted(groups.length, "group") + where;
    byId("browser").hidden = !groups.length;
    browser.list(groups, address.get("group"));
  });
  address.watch("group", ["group"], () => browser.choose(address.get("group")));
}

const GROUP_RELATIVE = ["grpo", "dr_grpo", "dapo", "gspo", "sapo", "cispo", "m2po", "rloo"];

// Marks a group's responses as not trained if its rewards are all equal and the recipe then gives no gradient.
// Older releases did not log this.
function withFlatMarked(group, recipe) {
  const isOff = (key) => !Number(recipe[`algorithm.${key}`]) && recipe[`algorithm.${key}`] !== "true";
  const others = ["kl_coef", "entropy_coef", "overlong_buffer", "whiten_advantages"];
  const isKnown = GROUP_RELATIVE.includes(recipe["algorithm.name"]); // a plug-in may train on a flat group
  const byRewardsAlone = isKnown && recipe["algorithm.norm_mean"] === "group" && others.every(isOff);
  const turns = group.responses.flatMap(({ turns }) => turns ?? []);
  const isPenalized =
    turns.some(({ flags }) => flags.length) &&
    !["invalid_tool_call_advantage", "malformed_thinking_advantage"].every(isOff);
  const isFlat = scored(group.responses).length > 1 && !KINDS["Rewards differ"](group.responses);
  const hasProcessCredit = recipe["algorithm.credit"]?.includes("process"); // equal totals may be earned differently
  if (!byRewardsAlone || isPenalized || hasProcessCredit || !isFlat) return group;
  const marked = (one) => (one.notTrained || one.reward === null ? one : { ...one, notTrained: "flat" });
  return { ...group, responses: group.responses.map(marked) };
}

function describeSample({ sampled, steps, recipe }) {
  const kept = recipe["log.rollouts"] ?? "all";
  const why = kept === "all" ? "" : ` It has log.rollouts=${kept}.`;
  if (!sampled.length) return `This run has no rollouts of a finished step.${why}`;
  const shown = sum(sampled.map(({ groups }) => groups.length));
  const total = sum(sampled.map((step) => step.total));
  if (shown === total && sampled.length === steps.length) {
    const every = why ? "Every group that the run logged" : "Every group of the run";
    return `${every}: ${counted(shown, "group")} in ${counted(steps.length, "step")}.${why}`;
  }
  const ofSteps = `${sampled.length} of the run's ${counted(steps.length, "step")}`;
  const groups = why ? "logged groups" : "groups";
  const ofGroups =
    shown === total
      ? `all their ${groups}`
      : `${plain(shown)} of their ${plain(total)} ${groups}, the first of each step`;
  return `A sample: ${ofSteps}, and ${ofGroups}.${why || " The rest are in rollouts.jsonl."}`;
}

const meanReward = (responses) => mean(scored(responses).map(({ reward }) => reward));

// Returns a group's entry in the list, with a dot for each response. Under a shaped reward, which is nearly always
// above 0, a dot shows whether the response is above its group's mean.
function groupEntry(group) {
  const kind = (response) => {
    if (!group.isShaped || response.reward === null) return outcome(response);
    return response.reward > meanReward(group.responses) + 1e-9 ? "neutral ahead" : "neutral";
  };
  const marks = group.responses.map((response) => element("i", { className: kind(response) }));
  return [
    excerptOf(group, `Group ${group.id}`),
    element("span", { className: "marks" }, note(`Step ${group.step}`), ...marks),
  ];
}

function groupView(group) {
  const { step, id, responses, isShaped } = group;
  const count = (kind) => responses.filter((response) => outcome(response) === kind).length;
  const tally = isShaped
    ? `mean reward ${plain(meanReward(responses))}`
    : `${count("correct")} of ${responses.length} Correct`;
  const unscored = count("unscored") ? `, ${count("unscored")} unscored` : "";
  return [
    element("h3", {}, "Prompt", note(` · ${joined(`step ${step}, group ${id}`, group.source)}`)),
    ...promptViews(group),
    element("h3", {}, "Responses", note(` · ${scored(responses).length ? tally + unscored : "none was scored"}`)),
    ...responses.map((response) => responseView(response, isShaped)),
  ];
}
