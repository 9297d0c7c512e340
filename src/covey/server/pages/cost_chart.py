"""Lays out the chart of an evaluation's pass rates against what each variant used."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

from covey.server.pages import figures
from covey.types.values import Json

WIDTH, HEIGHT = 400, 230
LEFT, RIGHT, TOP, BOTTOM = 52, 370, 14, 186
LABEL_WIDTH, LABEL_HEIGHT = 26, 12


def cost_chart(variants: Sequence[Json]) -> Json:
    """Tokens stand in for a cost that is unknown or zero. None if there is nothing to compare."""
    amounts = [each["usage"]["cost_usd"] for each in variants]
    is_cost = None not in amounts and any(amounts)
    if not is_cost:
        amounts = [figures.tokens(each["usage"]) for each in variants]
    if len(variants) < 2 or not any(amounts):
        return None
    text: Callable[[float], str] = figures.money if is_cost else "{:,.0f}".format
    end = _axis_end(max(amounts))
    points = [
        {
            "name": each["name"],
            "amount": text(amount),
            "rate": f"{each['pass_rate']:.0%}",
            "x": _x(amount / end),
            "y": _y(each["pass_rate"]),
            "interval": [*map(_y, each["interval"])],
        }
        for each, amount in zip(variants, amounts, strict=True)
    ]
    return {
        "measure": "Cost" if is_cost else "Tokens",
        "size": (WIDTH, HEIGHT),
        "box": (LEFT, RIGHT, TOP, BOTTOM),
        "x_ticks": [(_x(share), text(end * share)) for share in (0, 0.5, 1)],
        "y_ticks": [(_y(share), f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 1)],
        "points": points,
        "labels": _labels(points),
    }


def _axis_end(highest: float) -> float:
    """A round number whose half is round too."""
    unit = Decimal(10) ** math.floor(math.log10(highest))
    return next(end for step in (2, 4, 6, 8, 10) if (end := float(step * unit)) >= highest)


def _x(share: float) -> float:
    return round(LEFT + share * (RIGHT - LEFT), 1)


def _y(share: float) -> float:
    return round(BOTTOM - share * (BOTTOM - TOP), 1)


def _labels(points: Sequence[Json]) -> list[Json]:
    """Each point's number. Points whose labels would overlap share one, in order from the left."""
    labels: list[Json] = []
    for number, point in sorted(enumerate(points, 1), key=lambda each: each[1]["x"]):
        near = (
            each
            for each in labels
            if point["x"] - each["x"] < LABEL_WIDTH and abs(point["y"] - each["y"]) < LABEL_HEIGHT
        )
        if (label := next(near, None)) is None:
            labels.append(label := {"y": point["y"], "numbers": []})
        label["x"] = point["x"]
        label["numbers"].append(number)
    return labels
