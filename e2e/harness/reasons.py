"""Writes the tables of docs/reference/reasons.md from the enum that the operator uses."""

import re

from . import ROOT

PAGE = ROOT / "docs/reference/reasons.md"
ENUM = re.compile(r"pub enum Reason \{\n(.*?)\n\}", re.DOTALL)
GENERATED = re.compile(r"(<!-- Generated from [^\n]*-->\n).*?(<!-- End of the generated part)", re.DOTALL)


def page() -> str:
    """The page as it should be: a plain comment in the enum opens a table, and each variant is a row."""
    [body] = ENUM.findall((ROOT / "src/api/reason.rs").read_text())
    tables = ""
    for group in re.split(r"^ *// ", body, flags=re.MULTILINE)[1:]:
        rows = "".join(f"| `{name}` | {means} |\n" for means, name in re.findall(r"/// (.*)\.\n *(\w+),", group))
        tables += f"\n## {group.splitlines()[0]}\n\n| Reason | State and meaning |\n|---|---|\n{rows}"
    return GENERATED.sub(lambda found: f"{found[1]}{tables}\n{found[2]}", PAGE.read_text())
