// The controls above the charts: which runs, whether averaged, how smooth, and which further metrics.

const SMOOTHINGS = [1, 3, 5, 11, 25, 51, 101];
const SERIES_KEYS = ["average", "hide"];
const changeCurves = (changes) => address.set({ at: null, ...changes });
const hasSeeds = (report) => report.families.length < report.runs.length;
const isAveraged = (report) =>
  hasSeeds(report) && (address.get("average") ?? (report.families.length > 1 ? "1" : "0")) === "1";
const chosenSeries = (report) => seriesOf(report, isAveraged(report), address.all("hide"));

// Returns the function that draws them.
function startCurves(report) {
  const lastStep = Math.max(1, ...report.runs.map(lastStepOf));
  const standard = standardPanels(report.runs);
  const further = everyPanel(report.runs).filter(({ metric }) => !standard.some((panel) => panel.metric === metric));
  const smoothings = SMOOTHINGS.map((steps) => [steps, steps > 1 ? `${steps} steps` : "none"]);
  const usual = SMOOTHINGS.findLast((steps) => steps <= lastStep / 80) ?? 1;
  byId("averaging").hidden = !hasSeeds(report);
  byId("average").onchange = ({ target }) => changeCurves({ average: Number(target.checked) });
  byId("smoothing").onchange = ({ target }) => changeCurves({ smooth: target.value });
  startAdding(byId("more"), byId("add"));

  return () => {
    const [allSeries, names] = [chosenSeries(report), unique(address.all("add"))];
    const series = allSeries.filter(({ runs }) => runs.length);
    const smoothing = offer(byId("smoothing"), smoothings, address.get("smooth"), usual);
    const added = names.flatMap((name) => further.filter(({ metric }) => metric === name));
    const others = further.filter((panel) => !added.includes(panel)).map(({ metric }) => [metric, metric]);
    offer(byId("more"), [["", "Add a metric…"], ...others], "");
    byId("add").hidden = true;
    byId("average").checked = isAveraged(report);
    fillKeepingFocus(byId("legend"), ...(report.runs.length > 1 ? allSeries.map(legendButton) : []));
    byId("curve-tools").classList.toggle("sticks", byId("curve-tools").offsetHeight < 130);

    const panels = [...standard, ...added.map((panel) => ({ ...panel, added: true }))];
    const unlogged = drawCharts(panels, { series, lastStep, smoothing }, ({ metric }) => {
      changeCurves({ add: names.filter((name) => name !== metric) });
      byId("more").focus({ preventScroll: true });
    }).map(({ title, advice }) => (advice ? `${title} (${advice})` : title));
    const absent = unlogged.length ? `Not logged: ${unlogged.join(", ")}.` : "";
    byId("unlogged").textContent = series.length ? absent : "No run is selected.";
  };
}

function legendButton({ name, label, colour, members, runs }) {
  const own = members.map((run) => run.name);
  const others = address.all("hide").filter((hidden) => !own.includes(hidden));
  const onclick = () => changeCurves({ hide: runs.length ? [...others, ...own] : others });
  return element(
    "button",
    { className: "control", ariaPressed: String(runs.length > 0), title: `Show or hide ${name}`, onclick },
    swatch(colour),
    label,
    runs.length > 0 && runs.length < members.length && note(` · ${runs.length} of ${members.length} runs`),
  );
}

// A closed select changes at every arrow key and letter. Those only look; Enter, the button or a click adds.
function startAdding(select, button) {
  let isLooking = false;
  function add() {
    if (!select.value) return;
    changeCurves({ add: [...address.all("add"), select.value] });
    select.focus({ preventScroll: true });
    [...byId("charts").querySelectorAll("figure:has(.remove)")].at(-1).scrollIntoView({ block: "nearest" });
  }
  select.onkeydown = (event) => {
    isLooking = event.key !== "Enter";
    if (isLooking || !select.value) return;
    event.preventDefault();
    add();
  };
  select.onkeyup = select.onpointerdown = select.onblur = () => void (isLooking = false);
  select.onchange = () => (isLooking ? (button.hidden = !select.value) : add());
  button.onclick = add;
}
