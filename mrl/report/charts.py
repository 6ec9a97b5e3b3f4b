"""Curves as SVG images. Inside an <img>, nothing in them can run."""

import base64
import io
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mrl.report.logs import Curve, RunLog

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
FEW_POINTS = 30
# The first of each line's metrics that a run has.
HELD_OUT = {"Held-out accuracy": ("pass_at_1", "accuracy"), "Held-out loss": ("loss",)}
TRAINING = {
    "reward_mean": "Reward",
    "accuracy": "Training accuracy",
    "entropy": "Entropy",
    "kl": "KL from the reference",
    "response_length_mean": "Response length, tokens",
    "truncated_share": "Share of responses cut off",
    "constant_group_share": "Share of constant groups",
    "sampler_mismatch": "Sampler mismatch",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "step_seconds": "Seconds a step",
}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def charts(runs: Sequence[RunLog]) -> Iterator[tuple[str, str]]:
    """Titles and data URLs, for the metrics that any run has."""
    panels: dict[str, list[Curve]] = {}
    for name in dict.fromkeys(name for run in runs for name in run.held_out):
        for title, metrics in HELD_OUT.items():
            sets = [run.held_out.get(name, {}) for run in runs]
            panels[f"{title}: {name}"] = [next((each[m] for m in metrics if m in each), {}) for each in sets]
    parts = dict.fromkeys(name for run in runs for name in run.curves if name.startswith("reward/"))
    entries = {name: f"Reward: {name.removeprefix('reward/')}" for name in parts if name.count("/") == 1}
    for metric, title in (TRAINING | (entries if len(entries) > 1 else {})).items():
        panels[title] = [run.curves.get(metric, {}) for run in runs]
    return ((title, _draw(curves)) for title, curves in panels.items() if any(curves))


def _draw(curves: Sequence[Curve]) -> str:
    figure = Figure((4.2, 2.5))
    axes = figure.add_axes((0.16, 0.18, 0.81, 0.74))
    for number, curve in enumerate(curves):
        marker = "o" if len(curve) < FEW_POINTS else ""
        axes.plot(list(curve), list(curve.values()), color=colour(number), linewidth=1.3, marker=marker, markersize=3)
    if all(value == 0 for curve in curves for value in curve.values()):
        axes.set_ylim(-0.05, 1)  # matplotlib would centre a flat line, and show negative shares
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_xlabel("step", fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
