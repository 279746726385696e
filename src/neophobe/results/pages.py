"""Loads and renders the Jinja templates of the HTML pages."""

from __future__ import annotations

from functools import cache
from typing import Any, BinaryIO

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from neophobe.health.coverage import EVENTS, INCOMPLETE, NORMAL
from neophobe.results import charts
from neophobe.results.heat_map import COLOR_STOPS
from neophobe.streams.poses import StampedPose
from neophobe.support.formatting import format_count, format_duration

CSS_CLASSES = {NORMAL: "good", INCOMPLETE: "caution", EVENTS: "bad", "error": "caution"}  # by verdict


@cache
def load_templates() -> Environment:
    loader = ChoiceLoader([PackageLoader("neophobe.results"), PackageLoader("neophobe.results", "static")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        count=format_count,
        duration=format_duration,
        utc=_format_utc,
        number=charts.format_number,
        css_class=CSS_CLASSES.get,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(heat_stops=COLOR_STOPS.tolist(), charts=charts)
    return environment


def write_page(file: BinaryIO, template: str, **values: Any) -> None:
    chunks = load_templates().get_template(template).generate(values)
    file.writelines(chunk.encode(errors="replace") for chunk in chunks)


def _format_utc(clock: float | None) -> str:
    text = StampedPose(clock).utc
    return f"{text[:10]} {text[11:19]} UTC" if text else ""
