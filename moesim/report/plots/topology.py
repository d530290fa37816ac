"""Each link's use: on a diagram of a small machine, and GPU by GPU on a large one."""

import re
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from moesim.report.layout import gpu_names, named_stages
from moesim.report.plots.canvas import CHARACTERS_AN_INCH, Plot, legend, panels, small_multiples, title
from moesim.report.plots.charts import on_hover
from moesim.report.ranking import Entry, Ranking
from moesim.report.style import SMALL, colours, markers
from moesim.system.hardware import Hardware
from moesim.system.topology import NO_LINK, Topology

_MOST_IN_DIAGRAM = 16  # GPUs
_MOST_SPELLED_OUT = 8  # GPUs; more leave no room for words and signs
_MOST_IN_COLUMN = 4  # GPUs
_LEAST_SCALE = 0.1  # of capacity: the darkest shade is never a link that is all but idle
_SHADES = ListedColormap(colormaps["YlGnBu"](np.linspace(0.2, 1, 128)))  # the palest would hide an idle link
_CAPTION = "Each link's mean use over the run, in its busier direction."
_KINDS = {  # by their names in a Topology
    "nvlink": "NVLink",
    "network": "NIC",
    "pcie": "PCIe",
    "switch": "PCIe switch",
    "dram": "host memory",
    "disk": "disk",
}


def draw(ranking: Ranking) -> Iterator[Plot]:
    """The baseline and the best policy, at the sweep point with the most GPUs and then the busiest link."""
    chosen = max(ranking.ran, key=lambda entry: (entry.gpus, entry.array("link_use").max(initial=0)))
    pair = dict.fromkeys([chosen.point.ran[0], chosen.point.ranked[0]])
    entries = [entry for entry in pair if entry.gpus > 1] or [chosen]
    busiest = max(entry.array("link_use").max(initial=0) for entry in entries)
    if chosen.gpus == 1 or not busiest:
        return
    if chosen.gpus > _MOST_IN_DIAGRAM:
        yield _by_gpu(entries)
    else:
        yield from (_Diagram(entry, max(busiest, _LEAST_SCALE)).plot() for entry in entries)


def _links(entry: Entry) -> tuple[Topology, np.ndarray]:
    """And `[links]`: the use of each in its busier direction."""
    use = entry.array("link_use").reshape(-1, 2).max(axis=1).repeat(2)
    return Topology(Hardware.model_validate(entry.scenario["hardware"])), use


def _by_gpu(entries: list[Entry]) -> Plot:
    colour, marker = colours(_KINDS), markers(_KINDS)

    def fill(axes: Axes, own: list[Entry]) -> None:
        (topology, use), names = _links(own[0]), gpu_names(own[0].scenario)
        for kind, label in _KINDS.items():
            if (links := getattr(topology, kind))[0] != NO_LINK and use[links].any():
                [line] = axes.plot(100 * use[links], color=colour[kind], marker=marker[kind], markersize=2, label=label)
                on_hover(line, (names.get(gpu, "") for gpu in range(len(links))))
        axes.update_datalim([(0, 0)])

    groups = {entry.title: [entry] for entry in entries}
    figure = small_multiples(groups, fill, "GPU", "Link in use (%)", across=1, sharey=True)
    legend(figure, {str(line.get_label()): line for axes in figure.axes for line in axes.lines})
    return Plot(figure, f"{_CAPTION} Kinds of link that carried nothing are left out.", entries)


class _Diagram:
    """From the top: hosts, switches, GPUs, each node's NVLink, and the network, whose links pass behind that."""

    def __init__(self, entry: Entry, busiest: float) -> None:
        self.entry, (self.topology, self.use) = entry, _links(entry)
        self.hardware, self.shades = self.topology.hardware, ScalarMappable(Normalize(0, busiest), _SHADES)
        self.x = np.arange(entry.gpus) + 0.4 * self.topology.node  # of each GPU, whose y is 0
        self.is_roomy = entry.gpus <= _MOST_SPELLED_OUT
        self.figure, [[self.axes]] = panels(1, 1, 1, wide=entry.gpus > _MOST_IN_COLUMN)

    def plot(self) -> Plot:
        for gpu, x in enumerate(self.x):
            self._box(np.array([x]), 0, f"GPU {gpu}" if self.is_roomy else str(gpu), "white")
        self._servers(self._hosts() + 0.55)
        self._fabric()
        self.axes.set_axis_off()
        self.axes.margins(0.01, 0.02)
        self.axes.autoscale_view()  # with no axis, nothing else does that before the layout is measured
        title(self.axes, self.entry.title, [])
        self.figure.set_figheight(0.45 * self.axes.dataLim.height + 0.8)
        shares = FuncFormatter(lambda share, _: f"{100 * share:g}%")
        scale = self.figure.colorbar(self.shades, ax=self.axes, location="bottom", shrink=0.5, aspect=30, format=shares)
        scale.set_label("Share of the link's capacity in use")
        scale.ax.locator_params(nbins=4)
        caption = _CAPTION if self.is_roomy else f"{_CAPTION} Numbers beside links are percentages."
        return Plot(self.figure, caption, [self.entry], is_diagram=True)

    def _hosts(self) -> float:
        """Return their height."""
        topology, hardware = self.topology, self.hardware
        height = 2 if hardware.pcie_switch else 1
        for link, x in zip(topology.pcie, self.x, strict=True):
            self._link(link, x, 0, 1, 0.5)
        for link in np.unique(topology.switch[topology.switch != NO_LINK]):
            xs = self.x[topology.switch == link]
            self._box(xs, 1, "PCIe switch" if len(xs) * 5 > hardware.count else "switch")
            self._link(link, xs.mean(), 1, 2, 1.5)
        has_room = hardware.nodes <= 1 + (hardware.count > _MOST_IN_COLUMN)
        for node in range(hardware.nodes if hardware.pcie else 0):
            inside = {"memory bus": topology.dram[node * hardware.gpus], "disk": topology.disk[node * hardware.gpus]}
            uses = [f"{part} {_percent(self.use[link])}" for part, link in inside.items() if link != NO_LINK]
            self._box(self.x[topology.node == node], height, ", ".join([f"host {node}", *uses]) if has_room else "host")
        return height

    def _servers(self, height: float) -> None:
        room = 0.75 * CHARACTERS_AN_INCH * self.figure.get_figwidth() / self.entry.gpus  # over each GPU
        for name, _, gpus, _ in (stage for stage in named_stages(self.entry.scenario) if stage.name):
            short = re.sub(r"([a-z])[a-z]+ |,", r"\1", name)  # "prefill 0, stage 1" is "p0 s1"
            self._box(self.x[gpus], height, name if len(name) <= room * len(gpus) else short, "#E3EFF7")

    def _fabric(self) -> None:
        topology = self.topology
        has_nvlink, has_network = topology.nvlink[0] != NO_LINK, topology.network[0] != NO_LINK
        depth = -2 if has_nvlink else -1  # of the network
        for nvlink, nic, x in zip(topology.nvlink, topology.network, self.x, strict=True):
            self._link(nvlink, x - 0.12 * has_network, 0, -1, -0.5)
            self._link(nic, x - 0.33 * has_nvlink, 0, depth, depth + 0.5)
        for domain in np.unique(topology.domain) if has_nvlink else ():
            self._box(self.x[topology.domain == domain], -1, "NVLink")
        if has_network:
            self._box(self.x, depth, "network")

    def _box(self, xs: np.ndarray, y: float, text: str, fill: str = "#F2F2F2") -> None:
        left, right = xs.min() - 0.42, xs.max() + 0.42
        self.axes.add_patch(Rectangle((left, y - 0.2), right - left, 0.4, fc=fill, ec="#777777", lw=0.6, zorder=3))
        self.axes.text((left + right) / 2, y, text, ha="center", va="center", size=SMALL, zorder=4)

    def _link(self, link: int, x: float, start: float, end: float, label_at: float) -> None:
        if link == NO_LINK:
            return
        share, width = self.use[link], 3.5 if self.is_roomy else 2.5
        self.axes.plot([x, x], [start, end], color=self.shades.to_rgba(share), linewidth=width, solid_capstyle="butt")
        text = _percent(share) if self.is_roomy else _percent(share).strip("%").replace("<0", "<")
        self.axes.annotate(text, (x, label_at), (3, 0), textcoords="offset points", va="center", size=SMALL)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 or not share else f"{share:.1%}" if share >= 0.0005 else "<0.1%"
