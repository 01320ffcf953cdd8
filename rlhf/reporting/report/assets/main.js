// The entry point: shows the sections that the runs have data for, and sets up the links to them.

const darkTheme = matchMedia("(prefers-color-scheme: dark)");

function goTo(section) {
  section.scrollIntoView();
  section.focus({ preventScroll: true });
}

// Sets up the navigation links. Each keeps the rest of the view's state, which a plain #fragment would replace.
function startLinks() {
  for (const link of document.querySelectorAll("nav a")) {
    const section = byId(link.dataset.section);
    link.hidden = section.hidden;
    address.watch(`link to ${section.id}`, null, () => (link.href = `#${address.with({ at: section.id })}`));
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      address.set({ at: section.id });
      goTo(section);
    };
  }
}

// Draws a report. `browse(section, runs, start)` starts a section of responses, which a live page may put off.
function showReport(report, browse) {
  const { runs, title } = report;
  const values = (key) => unique(runs.map((run) => run.recipe[key]).filter(Boolean)).join(", ");
  document.querySelector("h1").textContent = title;
  byId("subtitle").textContent = joined(values("algorithm.name"), values("model.name") || runs[0].evaluatedModel);

  const evaluated = runs.filter((run) => run.heldOut);
  const sampling = runs.filter((run) => isTrained(run) && !isOffline(run));
  byId("curves").hidden = !runs.some(isTrained);
  byId("sources").hidden = sourcesOf(runs).length < 2;
  byId("held-out").hidden = !evaluated.length;
  byId("groups").hidden = !sampling.length;
  byId("recipes").hidden = runs.every((run) => !Object.keys(run.recipe).length);

  const drawTables = () => [drawSummary, drawRecipes].forEach((draw) => draw(report, chosenSeries(report)));
  const drawCurves = byId("curves").hidden ? () => {} : startCurves(report);
  const drawSources = byId("sources").hidden ? () => {} : startSources(report);
  address.watch("tables", SERIES_KEYS, drawTables);
  address.watch("curves", [...SERIES_KEYS, "smooth", "add"], drawCurves);
  address.watch("sources", [...SERIES_KEYS, "smooth", ...SOURCE_KEYS], drawSources);
  darkTheme.onchange = () => [drawTables, drawCurves, drawSources].forEach((draw) => draw());
  if (evaluated.length) browse(byId("held-out"), evaluated, startHeldOut);
  if (sampling.length) browse(byId("groups"), sampling, startGroups);
  startLinks();
}

function start() {
  const report = JSON.parse(byId("report").textContent);
  showReport(report, report.live ? browseWhenIdle : (_, runs, startSection) => startSection(runs));
  address.watch("keys", ["keys"], () => (byId("same").open = address.get("keys") === "all"));
  byId("shared-title").onclick = (event) => {
    event.preventDefault();
    address.set({ at: "recipes", keys: byId("same").open ? null : "all" });
  };
  if (report.live) followReport(report.live);
  // A shared address has no saved scroll position, so it opens at its section.
  const wanted = [...document.querySelectorAll("section[id]")].find(({ id }) => id === address.get("at"));
  if (wanted && !history.state) goTo(wanted);
  restorePlace();
}

start();
