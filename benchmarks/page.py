"""Writes measured figures into the docs' performance page."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLOURS = ["#0072b2", "#e69f00", "#999999"]  # distinct for colour-blind readers too

Panel = dict[str, dict[str, float]]  # by workload, then by contender


def write_table(name: str, rows: list[list[str]]) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    header, *body = rows
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, found = pattern.subn(lambda old: f"{old[1]}\n{table}\n{old[2]}", PAGE.read_text("utf-8"))
    if found != 1:
        raise SystemExit(f"{PAGE} needs one pair of lines <!-- {name} --> and <!-- end -->.")
    PAGE.write_text(text, "utf-8")


def write_plot(name: str, panels: dict[str, Panel], shown: list[str], baseline: str) -> None:
    """Draw each shown contender's time as a bar, in units of the baseline's."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((9, 3.2), layout="constrained")
    width = 0.8 / len(shown)
    for axes, (title, panel) in zip(figure.subplots(1, len(panels), sharey=True), panels.items()):
        for i, contender in enumerate(shown):
            places = [k + (i - (len(shown) - 1) / 2) * width for k in range(len(panel))]
            ratios = [times[contender] / times[baseline] for times in panel.values()]
            bars = axes.bar(places, ratios, width, color=COLOURS[i], label=contender)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set(title=title, xticks=range(len(panel)), xticklabels=list(panel))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel(f"Time of a step ({baseline} = 1)")
    figure.axes[0].legend(frameon=False, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(PAGE.with_name(f"{name}.svg"), metadata={"Date": None, "Creator": None})
