"""A picture of the steps around each pause."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.support.cluster import ROOT

PATH = ROOT / "build/steps.svg"


def steps_against_time(steps_by_system):
    figure = Figure(figsize=(9, 4), layout="constrained")
    whole, detail = figure.subplots(1, 2, width_ratios=(3, 2))
    for name, lines in steps_by_system.items():
        firsts = list({line["step"]: line for line in reversed(lines)}.values())[::-1]
        seconds = [line["time"] - lines[0]["time"] for line in firsts]
        steps = [line["step"] - lines[0]["step"] for line in firsts]
        for axes in (whole, detail):
            axes.plot(seconds, steps, label=name.strip("`"), linewidth=1.5)
    whole.set(title="A grow, a kill with its replacement, and a shrink", xlabel="Seconds", ylabel="Steps")
    detail.set(title="The first 25 seconds", xlabel="Seconds", xlim=(0, 25))
    whole.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "steps"}):
        PATH.parent.mkdir(exist_ok=True)
        figure.savefig(PATH, metadata={"Date": None, "Creator": None})
    print(f"The plot is in {PATH.relative_to(ROOT)}")
