"""The tables of docs/benchmarks.md, from benchmarks/results.toml."""

import tomllib

from references import ROOT
from references.markdown import table


def results() -> dict[str, str]:
    """Each benchmark's table, with where its figures come from."""
    tables = tomllib.loads((ROOT / "benchmarks/results.toml").read_text(encoding="utf-8"))
    origin = "`{command}`; {hardware}; {date}; opwatch {version}."
    return {
        name: f"{table(each['rows'][0], each['rows'][1:])}\n\n{origin.format_map(each)}"
        for name, each in tables.items()
    }
