"""Results as Markdown, and as charts for a terminal and for a page."""

import html

from benchmarks.plan import FERRULE

MARKER = "<!-- results -->"
CHART = "performance.svg"
HEAD = "| Suite | Measure | Ferrule | Against | Ratio | Target | Run |\n|---|---|---:|---:|---:|---|---|"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2f}"


def _row(cells):
    return f"| {' | '.join(cells)} |"


def _grid(head, rows):
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    return "\n".join(map(_row, lines))


def section(table):
    rows = [[name, *map(number, values)] for name, values in table.rows.items()]
    return f"### {table.title}\n\n{table.unit}.\n\n{_grid(['', *table.columns], rows)}"


def figure_rows(suite, table, run):
    """The suite's rows of the published table. `run` says when and how it was measured."""
    for figure in table.figures:
        against = ["", ""]
        if figure.against:
            against = [number(figure.against), f"{figure.value / figure.against:.2f}"]
        target = f"≥ {figure.at_least:g}" if figure.at_least else figure.at_most and f"≤ {figure.at_most:g}"
        verdict = target if figure.met else f"{target}, **missed**"
        yield _row([f"`{suite}`", figure.name, number(figure.value), *against, verdict or "", run])


def figures(tables, run):
    """`tables` maps the names of suites to their results."""
    return "\n".join([HEAD, *(row for suite in tables for row in figure_rows(suite, tables[suite], run))])


def _panels(table):
    """Each column, with every row's value and its share of the largest."""
    for n, column in enumerate(table.columns):
        top = max(values[n] for values in table.rows.values())
        yield column, [(name, values[n], values[n] / top) for name, values in table.rows.items()]


def bars(table):
    lines = [table.unit]
    for column, entries in _panels(table):
        lines += ["", column]
        lines += [
            f"  {name:<24} {'█' * round(40 * share) or '▏'} {number(value)}" for name, value, share in entries
        ]
    return "\n".join(lines)


def svg(table):
    labels, panel, longest, row = 170, 150, 96, 28
    width, height = labels + panel * len(table.columns), 76 + row * len(table.rows)

    def text(x, y, words, style=""):
        return f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        text(12, 24, f"{table.unit}. Longer is better; each panel has its own scale.", 'fill="#59636e"'),
        *(text(labels - 10, 80 + row * n, name, 'text-anchor="end"') for n, name in enumerate(table.rows)),
    ]
    for place, (column, entries) in enumerate(_panels(table)):
        left = labels + panel * place
        parts.append(text(left, 54, column, 'font-weight="600"'))
        for n, (name, value, share) in enumerate(entries):
            colour, length = "#b45309" if name == FERRULE else "#afb8c1", max(1, longest * share)
            parts.append(
                f'<rect x="{left}" y="{66 + row * n}" width="{length:.1f}" height="19" fill="{colour}"/>'
            )
            parts.append(text(left + length + 6, 80 + row * n, number(value)))
    return "\n".join([*parts, "</svg>\n"])


def rewrite(page, tables, run, suites):
    """Replace the rows of the suites in `tables`, keep the others, and put all in the order of `suites`."""
    before, old, after = page.read_text(encoding="utf-8").split(MARKER)
    rows = []
    for suite in suites:
        kept = (row for row in old.splitlines() if row.startswith(f"| `{suite}` |"))
        rows += figure_rows(suite, tables[suite], run) if suite in tables else kept
    table = "\n".join([HEAD, *rows])
    page.write_text(f"{before}{MARKER}\n\n{table}\n\n{MARKER}{after}", encoding="utf-8")
