"""Places a graph in rows from the top down, with room for each arrow and its label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

GAP_X, GAP_Y = 22, 14
SWEEPS = 8

Size = tuple[float, float]


@dataclass(slots=True, eq=False)
class Cell:
    """The space for a node, a label or a bend of an arrow. `x` and `y` are its centre."""

    width: float = 0
    height: float = 0
    row: int = 0
    x: float = 0
    y: float = 0
    above: list["Cell"] = field(default_factory=list)
    below: list["Cell"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Link:
    start: str
    end: str
    label: Size


@dataclass(frozen=True, slots=True)
class Layout:
    width: float
    height: float
    cells: Mapping[str, Cell]
    routes: Sequence[Sequence[Cell]]
    """Each link's cells, from start to end. The second cell holds the label."""


def lay_out(sizes: Mapping[str, Size], links: Sequence[Link]) -> Layout:
    """`sizes` are in the order of the flow, so a link to an earlier node leads back up."""
    cells = {id: Cell(*size) for id, size in sizes.items()}
    place = {id: number for number, id in enumerate(sizes)}
    downward = [sorted((link.start, link.end), key=place.__getitem__) for link in links]
    # Nodes take the even rows, which leaves the odd rows for labels.
    for upper, lower in sorted(downward, key=lambda pair: place[pair[1]]):
        cells[lower].row = max(cells[lower].row, cells[upper].row + 2)
    rows: dict[int, list[Cell]] = defaultdict(list)
    for cell in cells.values():
        rows[cell.row].append(cell)
    routes = []
    for link, (upper, lower) in zip(links, downward, strict=True):
        between = [Cell(row=row) for row in range(cells[upper].row + 1, cells[lower].row)]
        route = [cells[upper], *between, cells[lower]]
        for high, low in pairwise(route):
            high.below.append(low)
            low.above.append(high)
        for cell in between:
            rows[cell.row].append(cell)
        routes.append(route if upper == link.start else route[::-1])
        routes[-1][1].width, routes[-1][1].height = link.label
    ordered = [rows[number] for number in sorted(rows)]
    _spread(ordered)
    return Layout(*_move_to_origin(ordered), cells, routes)


def _spread(rows: list[list[Cell]]) -> None:
    """Move each cell toward its neighbours in the previous row, sweeping down and up in turn."""
    for row in rows:
        _pack(row, dict.fromkeys(row, 0))
    for sweep in range(SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            neighbours = {cell: cell.below if sweep % 2 else cell.above for cell in row}
            wanted = {s: fmean(n.x for n in near or [s]) for s, near in neighbours.items()}
            row.sort(key=wanted.__getitem__)
            _pack(row, wanted)


def _pack(row: list[Cell], wanted: Mapping[Cell, float]) -> None:
    """Place cells near their `wanted` x without overlap. Cells that collide move as a cluster."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + GAP_X)
    clusters: list[list[float]] = []
    for cell, offset in zip(row, offsets, strict=True):
        clusters.append([wanted[cell] - offset])
        while len(clusters) > 1 and fmean(clusters[-2]) > fmean(clusters[-1]):
            clusters[-2:] = [clusters[-2] + clusters[-1]]
    shifts = [shift for cluster in clusters for shift in [fmean(cluster)] * len(cluster)]
    for cell, offset, shift in zip(row, offsets, shifts, strict=True):
        cell.x = offset + shift


def _move_to_origin(rows: list[list[Cell]]) -> Size:
    """Move the layout to the top left corner, and return its size."""
    cells = [cell for row in rows for cell in row]
    left = min((cell.x - cell.width / 2 for cell in cells), default=0)
    top = 0.0
    for row in rows:
        height = max(cell.height for cell in row)
        for cell in row:
            cell.x, cell.y = cell.x - left, top + height / 2
        top += height + GAP_Y
    return max((cell.x + cell.width / 2 for cell in cells), default=0), max(top - GAP_Y, 0)
