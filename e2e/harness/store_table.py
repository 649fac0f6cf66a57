"""Writes the tables of docs/reference/compatibility.md from what `sluice check` says of real stores."""

from collections.abc import Sequence

from . import ROOT
from .cluster import Json
from .commands import Commands
from .reasons import GENERATED
from .stores import Store

PAGE = ROOT / "docs/reference/compatibility.md"


def _table(title: str, reports: list[Json], columns: list[dict[str, str]]) -> str:
    head = [[title, *(report["flavor"] for report in reports)], ["---"] * (1 + len(reports))]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return "".join(f"| {' | '.join(row)} |\n" for row in head + rows)


def page(cli: Commands, stores: Sequence[Store]) -> str:
    """The page as it should be."""
    reports = [cli.direct(store).json("check") for store in stores]
    promises = [{it["promise"]: it["holds"] for it in report["promises"]} for report in reports]
    answers = [{f"`{name}`": answer for name, answer in report["answers"].items()} for report in reports]
    tables = f"\n{_table('Promise', reports, promises)}\n{_table('Answer', reports, answers)}\n"
    return GENERATED.sub(lambda found: f"{found[1]}{tables}{found[2]}", PAGE.read_text())
