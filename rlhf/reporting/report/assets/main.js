// The entry point: shows the sections that the runs have data for, and sets up the links to them.

const report = JSON.parse(byId("report").textContent);

function goTo(section) {
  section.scrollIntoView();
  section.focus({ preventScroll: true });
}

// Sets up the navigation links. Each keeps the rest of the view's state, which a plain #fragment would replace.
function startLinks() {
  const sections = [...document.querySelectorAll("nav a")].map((link) => {
    const section = byId(link.dataset.section);
    link.hidden = section.hidden;
    address.watch(null, () => (link.href = `#${address.with({ at: section.id })}`));
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      address.set({ at: section.id });
      goTo(section);
    };
    return section;
  });
  // A shared address has no saved scroll position, so it opens at its section.
  const wanted = sections.find(({ id }) => id === address.get("at"));
  if (wanted && !history.state) goTo(wanted);
  restorePlace();
}

function start() {
  const { runs } = report;
  const values = (key) => unique(runs.map((run) => run.recipe[key]).filter(Boolean)).join(", ");
  byId("subtitle").textContent = joined(values("algorithm.name"), values("model.name") || runs[0].evaluatedModel);

  const evaluated = runs.filter((run) => run.heldOut);
  const sampling = runs.filter((run) => isTrained(run) && !isOffline(run));
  byId("curves").hidden = !runs.some(isTrained);
  byId("held-out").hidden = !evaluated.length;
  byId("groups").hidden = !sampling.length;
  byId("recipes").hidden = runs.every((run) => !Object.keys(run.recipe).length);

  const drawTables = () => [drawSummary, drawRecipes].forEach((draw) => draw(report, chosenSeries(report)));
  const drawCurves = byId("curves").hidden ? () => {} : startCurves(report);
  address.watch(SERIES_KEYS, drawTables);
  address.watch([...SERIES_KEYS, "smooth", "add"], drawCurves);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => [drawTables, drawCurves].forEach((draw) => draw());
  if (evaluated.length) startHeldOut(evaluated);
  if (sampling.length) startGroups(sampling);

  address.watch(["keys"], () => (byId("same").open = address.get("keys") === "all"));
  byId("shared-title").onclick = (event) => {
    event.preventDefault();
    address.set({ at: "recipes", keys: byId("same").open ? null : "all" });
  };
  startLinks();
}

start();
