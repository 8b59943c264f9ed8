"""A run's results as a table and a chart. The first server is compared with the best other."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import IO

from gateway.bench.workloads import WORKLOADS


@dataclass
class Results:
    servers: list[str]
    rates: defaultdict[str, dict[str, list[float]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """By workload and server, each round's."""

    def medians(self, workload: str) -> dict[str, float]:
        return {server: median(rates) for server, rates in self.rates[workload].items()}

    def ratio(self, workload: str) -> float | None:
        medians = self.medians(workload)
        own, best = medians.pop(self.servers[0], None), max(medians.values(), default=0)
        return own / best if own is not None and best else None

    def heading(self) -> str:
        names = ["Workload", *self.servers, *["Over the fastest other"] * (len(self.servers) > 1)]
        return f"{_row(names)}\n|{'---|' * len(names)}"

    def row(self, workload: str) -> str:
        cells = [f"`{workload}`, {WORKLOADS[workload].unit}"]
        for rates in map(self.rates[workload].get, self.servers):
            figures = map(_figure, (median(rates), min(rates), max(rates))) if rates else None
            cells.append("{} ({} to {})".format(*figures) if figures else "")
        if len(self.servers) > 1:
            cells.append(f"{ratio:.2f}" if (ratio := self.ratio(workload)) else "")
        return _row(cells)

    def draw(self, file: IO[bytes]) -> None:
        """Each bar is a median, as a multiple of the fastest other server's."""
        from matplotlib.figure import Figure

        shown = [name for name in self.rates if self.rates[name]]
        height = 0.8 / len(self.servers)
        figure = Figure(
            figsize=(7.5, 1 + 0.2 * len(shown) * (len(self.servers) + 1)), layout="constrained"
        )
        axes = figure.subplots()
        for number, server in enumerate(self.servers):
            places, shares = [], []
            for place, medians in enumerate(map(self.medians, shown)):
                others = (rate for name, rate in medians.items() if name != self.servers[0])
                if server in medians and (unit := max(others, default=medians[server])):
                    places.append(place + (number + 0.5) * height - 0.4)
                    shares.append(medians[server] / unit)
            bars = axes.barh(places, shares, height, label=server.replace("$", r"\$"))
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.set_yticks(range(len(shown)), shown)
        axes.set_xlabel("Speed, as a multiple of the fastest other server's")
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(file, format="png", dpi=110)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 10 else f"{rate:.2f}"
