"""Turns panels and rows into Grafana's JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lorakeet_core.types import Json

WIDTH = 24
DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    unit: str
    queries: Mapping[str, str]
    """The PromQL query for each legend."""
    kind: str = "timeseries"
    options: Json = field(default_factory=dict)
    defaults: Json = field(default_factory=dict)


Line = Sequence[Panel]
"""The panels of a line stand side by side, with equal widths."""


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], *, stacked: bool = False
) -> Panel:
    custom = {
        "fillOpacity": 40 if stacked else 5,
        "showPoints": "never",
        "stacking": {"mode": "normal" if stacked else "none"},
    }
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    return Panel(title, description, unit, queries, options=options, defaults={"custom": custom})


def stat(
    title: str,
    description: str,
    unit: str,
    query: str,
    *,
    by: str = "",
    bad_from: float | None = None,
    absent: str = "-",
) -> Panel:
    """Return a panel that shows one number, or one for each value of the label `by`."""
    steps: list[Json] = [{"color": "text", "value": None}]
    if bad_from is not None:
        steps = [{"color": "green", "value": None}, {"color": "red", "value": bad_from}]
    options = {
        "reduceOptions": {"calcs": ["lastNotNull"]},
        "graphMode": "none",
        "textMode": "value_and_name" if by else "value",
    }
    defaults = {"thresholds": {"mode": "absolute", "steps": steps}, "noValue": absent}
    queries = {"{{" + by + "}}" if by else title: query}
    return Panel(title, description, unit, queries, "stat", options, defaults)


def table(title: str, description: str, query: str, absent: str) -> Panel:
    """Return a table that shows the labels of each series."""
    return Panel(title, description, "none", {"": query}, "table", defaults={"noValue": absent})


def lay_out(rows: Mapping[str, Sequence[Line]]) -> list[Json]:
    return [panel | {"id": number} for number, panel in enumerate(_placed(rows), 1)]


def _placed(rows: Mapping[str, Sequence[Line]]) -> Iterator[Json]:
    top = 0
    for title, lines in rows.items():
        place = {"x": 0, "y": top, "w": WIDTH, "h": 1}
        yield {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": place}
        top += 1
        for line in lines:
            width = WIDTH // len(line)
            height = 4 if all(panel.kind == "stat" for panel in line) else 8
            for index, panel in enumerate(line):
                place = {"x": index * width, "y": top, "w": width, "h": height}
                yield _json_of(panel) | {"gridPos": place}
            top += height


def _json_of(panel: Panel) -> Json:
    over_time = panel.kind == "timeseries"
    targets = [
        {
            "refId": chr(ord("A") + index),
            "expr": query,
            "legendFormat": legend,
            "format": "table" if panel.kind == "table" else "time_series",
            "range": over_time,
            "instant": not over_time,
        }
        for index, (legend, query) in enumerate(panel.queries.items())
    ]
    body = {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": DATASOURCE,
        "targets": targets,
        "options": panel.options,
        "fieldConfig": {"defaults": {"unit": panel.unit} | panel.defaults, "overrides": []},
    }
    if panel.kind == "table":
        hidden = {"excludeByName": {"Time": True, "Value": True}}
        body["transformations"] = [{"id": "organize", "options": hidden}]
    return body


def label_variable(label: str, series: str, *, many: bool) -> Json:
    variable = {
        "name": label,
        "label": label.capitalize(),
        "type": "query",
        "datasource": DATASOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,  # Grafana refreshes it when the time range changes.
        "sort": 1,
    }
    everything = {"text": "All", "value": "$__all"}
    choices = {"multi": True, "includeAll": True, "allValue": ".*", "current": everything}
    return variable | choices if many else variable
