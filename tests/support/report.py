"""Rows for the report's logs, and ways to read its page."""

MARKUP = '</script><!--<script><img src=x onerror="document.title=1"> &amp; $data ${title} `é😀`'


def figure(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def drawn(page, title):
    """What each data set of a chart holds: a line, and then the lower and upper edge of its band."""
    sets = figure(page, title).locator("canvas").evaluate("c => c.chart.datasets.map(set => set.data)")
    return [[[point["x"], point["y"]] if isinstance(point, dict) else point for point in data] for data in sets]


def cells(page, table):
    """By row. A cell's lines are joined by a bar."""
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText || cell.textContent))"
    rows = page.locator(f"#{table} tr:has(td)").evaluate_all(read)
    return [[" | ".join(cell.strip().splitlines()) for cell in row] for row in rows]


def readout(page):
    return [page.text_content("#readout p"), *cells(page, "readout")]


def rewards(*values):
    return [{"step": step, "reward/mean": value} for step, value in enumerate(values, 1)]


def evaluation(step, accuracy, name="test"):
    greedy = {"accuracy": accuracy, "interval": [accuracy - 0.125, accuracy + 0.25]}
    return {"step": step, "sets": {name: {"prompts": 9, "greedy": greedy, "sampled": {"samples": 9}}}}
