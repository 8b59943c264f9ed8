"""The reliability diagram: how often answers were right, against how sure they were."""

from collections.abc import Sequence
from typing import IO

from matplotlib.figure import Figure

from gateway.decisions.calibration import BINS, Bin, Quality

# A bin with fewer answers stays off the curve, where one lucky answer would be the highest peak.
_FEW = 5


def draw(file: IO[bytes], image_format: str, title: str, before: Quality, after: Quality) -> None:
    figure = Figure(figsize=(5.5, 6.5), layout="constrained")
    curves, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    curves.plot((0, 1), (0, 1), "--", color="grey", linewidth=1, label="perfectly calibrated")
    for side, name, marker, quality in ((-1, "before", "s", before), (1, "after", "o", after)):
        label = f"{name}: calibration error {quality.calibration_error:.3f}"
        firm = [each for each in quality.bins if each.count >= _FEW]
        (line,) = curves.plot(*_points(firm), marker=marker, label=label)
        thin = [each for each in quality.bins if each.count < _FEW]
        curves.plot(*_points(thin), marker, color=line.get_color(), fillstyle="none")
        confidences, _ = _points(quality.bins)
        middles = [
            (min(int(each * BINS), BINS - 1) + 0.5 + side / 5) / BINS for each in confidences
        ]
        counts.bar(middles, [each.count for each in quality.bins], width=0.4 / BINS)
    if any(each.count < _FEW for each in (*before.bins, *after.bins)):
        curves.plot([], [], "o", color="grey", fillstyle="none", label=f"under {_FEW} answers")
    curves.set(xlim=(0, 1), ylim=(-0.02, 1.02), ylabel="Share that was right")
    curves.set_title(title, fontsize="medium", parse_math=False, wrap=True)
    curves.legend(loc="best")
    counts.set(xlabel="Probability of the likeliest option", ylabel="Answers")
    figure.savefig(file, format=image_format, dpi=120)


def _points(bins: Sequence[Bin]) -> tuple[list[float], list[float]]:
    return [each.confidence for each in bins], [each.accuracy for each in bins]
