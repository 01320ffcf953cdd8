// The recipes: the keys in which the runs differ, and those that they share.

function drawRecipes(report, allSeries) {
  const values = (runs, key) => unique(runs.map((run) => run.recipe[key] ?? "–")).join(", ");
  const names = allSeries.map(({ label, colour }) => [swatch(colour), label]);
  const keys = report.differing;
  const byKey = keys.map((key) => [key, ...allSeries.map(({ members }) => values(members, key))]);
  const bySeries = allSeries.map(({ members }, at) => [names[at], ...keys.map((key) => values(members, key))]);
  // The longer side runs down the page.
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
