"""A diagram as data, and as Mermaid."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Shape: TypeAlias = Literal["agent", "workflow", "point", "choice", "person", "fallback", "box"]
Ends = list[tuple[str, str]]
"""Arrows that have no target yet, each as its start node and its label."""

_SHAPES = {
    "agent": "[{}]",
    "workflow": "[[{}]]",
    "point": "([{}])",
    "choice": "{{{}}}",
    "person": "{{{{{}}}}}",
    "fallback": ">{}]",
}
# What must be escaped, because Mermaid, its Markdown or HTML could give it a meaning.
_SPECIAL = re.compile(
    r"[^\w .,'=!?+/():%-]|\b_|_\b|:(?! )|%(?=%)|^[-+]|(?<=\d)[.)](?= )|(?<=direction) |(?<=www)\."
)
_ENTITIES = {'"': "quot", "<": "lt", ">": "gt", "&": "amp"}


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    label: str
    shape: Shape
    box: str | None
    """The id of the box that contains this node."""
    agent: str = ""
    step: str = ""
    """The name of the step that this node represents, if known before the run."""


@dataclass(frozen=True, slots=True)
class Arrow:
    start: str
    end: str
    label: str
    dotted: bool


@dataclass(slots=True)
class Chart:
    nodes: dict[str, Node] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)
    boxes: list[str] = field(default_factory=list)
    """The ids of the boxes that are open for new nodes, outermost first."""

    def node(self, label: str, shape: Shape = "agent", *, agent: str = "", step: str = "") -> str:
        id = f"n{len(self.nodes) + 1}"
        self.nodes[id] = Node(id, label, shape, self.boxes[-1] if self.boxes else None, agent, step)
        return id

    @contextmanager
    def box(self, label: str, *, agent: str = "", step: str = "") -> Iterator[str]:
        self.boxes.append(id := self.node(label, "box", agent=agent, step=step))
        yield id
        self.boxes.pop()

    def join(self, ends: Ends, to: str, *, dotted: bool = False) -> Ends:
        self.arrows += [Arrow(start, to, label, dotted) for start, label in ends]
        return [(to, "")]

    def then(self, ends: Ends, label: str, shape: Shape, *, step: str = "") -> str:
        """Add a node that `ends` lead to, and return its id."""
        self.join(ends, node := self.node(label, shape, step=step))
        return node

    def mermaid(self) -> str:
        # Arrows come last, since an arrow inside a subgraph would pull its nodes into the subgraph.
        return "\n".join(["flowchart TD", *self._lines(None, "  "), *map(_line, self.arrows)])

    def _lines(self, box: str | None, indent: str) -> Iterator[str]:
        for node in (each for each in self.nodes.values() if each.box == box):
            if node.shape != "box":
                yield indent + node.id + _SHAPES[node.shape].format(_quoted(node.label))
                continue
            yield f"{indent}subgraph {node.id} [{_quoted(node.label)}]"
            yield from self._lines(node.id, f"{indent}  ")
            yield f"{indent}end"


def _line(arrow: Arrow) -> str:
    text = f"|{_quoted(arrow.label)}|" if arrow.label else ""
    return f"  {arrow.start} {'-.->' if arrow.dotted else '-->'}{text} {arrow.end}"


def _quoted(text: str) -> str:
    def entity(found: re.Match[str]) -> str:
        return f"#{_ENTITIES.get(found[0], ord(found[0]))};"

    return '"{}"'.format(_SPECIAL.sub(entity, " ".join(text.split())) or "#32;")
