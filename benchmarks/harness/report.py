"""The benchmark's results as Markdown tables and as a plot."""

from functools import partial
from statistics import geometric_mean

from harness.columns import COLUMNS


class Report:
    def __init__(self, rows):
        self._rows = {(row["column"], row["workload"]): row for row in rows}
        self._names = list(dict.fromkeys(name for _, name in self._rows))
        self._columns = [key for key in COLUMNS if any(key == column for column, _ in self._rows)]
        self._ours = [key for key in self._columns if COLUMNS[key].module == "in_tir"]
        self._peers = [key for key in self._columns if COLUMNS[key].needs]
        self.failures = [
            f"{key}, {name}: {row['failed']}" for (key, name), row in self._rows.items() if "failed" in row
        ]

    def _ms(self, key, name):
        return self._rows.get((key, name), {}).get("ms")

    def _fastest_peer(self, name):
        return min(filter(None, (self._ms(key, name) for key in self._peers)), default=None)

    def _ratios(self, key, baseline):
        pairs = {name: (baseline(name), self._ms(key, name)) for name in self._names}
        return {name: theirs / ours for name, (theirs, ours) in pairs.items() if theirs and ours}

    def _time(self, key, name):
        row = self._rows.get((key, name), {})
        if "ms" not in row:
            return "failed" * ("failed" in row)
        text = f"{row['ms']:.3g}" + f" {row.get('bound')}" * (key == "limit")
        return f"**{text}**" if COLUMNS[key].needs and row["ms"] == self._fastest_peer(name) else text

    def text(self):
        times = [[name, *(self._time(key, name) for key in self._columns)] for name in self._names]
        parts = [
            "Milliseconds a call; the fastest peer is bold.",
            _table([COLUMNS[k].title for k in self._columns], times),
        ]
        ratios = {}
        for key in self._ours:
            against = "TVM" if key == "replay" else "fastest peer"
            baseline = (lambda name: self._ms("tvm", name)) if key == "replay" else self._fastest_peer
            ratios[f"{COLUMNS[key].title} over {against}"] = self._ratios(key, baseline), "{:.2f}x"
        for key in self._ours:
            ratios[f"{COLUMNS[key].title}: share of limit"] = (
                self._ratios(key, lambda n: self._ms("limit", n)),
                "{:.0%}",
            )
        if ratios := {title: column for title, column in ratios.items() if column[0]}:
            rows = [[n, *(form.format(r[n]) if n in r else "" for r, form in ratios.values())] for n in self._names]
            for label, summary in (("geometric mean", geometric_mean), ("least", min)):
                rows.append([f"**{label}**", *(form.format(summary(r.values())) for r, form in ratios.values())])
            parts += ["Speed; more is better.", _table(list(ratios), rows)]
        for key in (key for key in self._ours if key != "replay"):
            over = {COLUMNS[peer].title: self._ratios(key, partial(self._ms, peer)) for peer in self._peers}
            if means := [f"{title} {geometric_mean(each.values()):.2f}x" for title, each in over.items() if each]:
                parts.append(f"{COLUMNS[key].title}, over each peer, in geometric mean: {', '.join(means)}.")
        if peaks := [row["gflops"] for row in self._rows.values() if "gflops" in row]:
            parts.append(f"The measured peak is {max(peaks):.0f} GFLOPS.")
        return "\n\n".join([*parts, *(f"Failed: {failure}" for failure in self.failures)])

    def plot(self, path):
        from matplotlib.figure import Figure

        keys = [key for key in self._columns if key != "limit"]
        figure = Figure(figsize=(12, 4.5), layout="constrained")
        axes = figure.subplots()
        for number, key in enumerate(keys):
            speeds = self._ratios(key, lambda name: self._fastest_peer(name) or self._ms(keys[0], name))
            places = [self._names.index(name) + 0.8 * (number + 0.5) / len(keys) - 0.4 for name in speeds]
            axes.bar(places, list(speeds.values()), 0.8 / len(keys), label=COLUMNS[key].title)
        axes.axhline(1, color="black", linewidth=0.5)
        axes.set_xticks(range(len(self._names)), self._names, rotation=20)
        has_peers = any(COLUMNS[key].needs for key in keys)
        axes.set_ylabel(f"speed over {'the fastest peer' if has_peers else COLUMNS[keys[0]].title}")
        axes.legend(ncols=5)
        figure.savefig(path)


def _table(titles, rows):
    rows = [["Workload", *titles], *rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths))} |" for row in rows)
