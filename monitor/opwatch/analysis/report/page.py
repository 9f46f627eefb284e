"""One HTML file that holds the verdict, its data and plotly.js."""

from __future__ import annotations

import base64
import json
import zlib
from functools import cache
from importlib.resources import files

import jinja2

from opwatch.analysis.database import Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import samples, sweep, trained, wording
from opwatch.analysis.report.charts import Charts
from opwatch.analysis.report.problems import gravest_first, is_meant
from opwatch.analysis.wording import one_line
from opwatch.encoding import plain

MOST_BYTES = 10_000_000
MOST_FINDINGS, MOST_HOPS, MOST_WARNINGS, MOST_PROBLEMS, MOST_QUANTIZED = 500, 50, 200, 200, 2000
UNNEEDED = ("fingerprint", "shape", "dtype", "call", "loss_scale")
_SCRIPTS = ("common", "steps", "timeline", "layers", "histograms", "bars", "main")
_FILES = files(__package__) / "page_files"


def render(folder: Folder, verdict: Row) -> bytes:
    charts, detail = Charts(folder), 1.0
    charts.update(verdict)
    while True:
        page = document(folder.name, body(folder, verdict, charts, detail)).encode()
        if len(page) < MOST_BYTES or detail < 0.01:
            return page
        detail /= 2


def document(name: str, content: str, version: str | None = None) -> str:
    """With the `version` of its content, the page asks its server for newer ones."""
    from plotly.offline import get_plotlyjs

    names = [*_SCRIPTS, "live"] if version else _SCRIPTS
    return _template("page.html").render(
        name=name,
        content=content,
        version=version,
        style=(_FILES / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((_FILES / f"{each}.js").read_text("utf-8") for each in names)],
    )


def body(
    folder: Folder, verdict: Row, charts: Charts, detail: float = 1.0, compression: int = 4
) -> str:
    """The sections and their data."""

    def packed(data: bytes) -> str:
        return base64.b64encode(zlib.compress(data, compression)).decode()

    views, cells = charts.draw(detail)
    quantized = verdict["quantization"][: int(MOST_QUANTIZED * detail)]
    data = {
        "views": views,
        "culprit": ((verdict["first_failure"] or {}).get("finding") or {}).get("module"),
        "quantization": plain(
            [each | {"format": wording.quant_format(each)} for each in quantized]
        ),
    }
    folder.database.progress.stage("writing the page")
    problems, most = gravest_first(verdict["problems"]), int(MOST_PROBLEMS * detail)
    return _template("body.html").render(
        verdict=verdict,
        wording=wording,
        trained=trained,
        sample_cells=samples.cells,
        sweep_cells=sweep.cells,
        name=folder.path.absolute().name,
        findings=_gravest_first(verdict)[: max(int(MOST_FINDINGS * detail), 2)],
        problems=[each for each in problems if not is_meant(each)][:most],
        probably_meant=[each for each in problems if is_meant(each)][:most],
        warnings=verdict["warnings"][: int(MOST_WARNINGS * detail)],
        most_hops=MOST_HOPS,
        data=data,
        packed_data=packed(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        packed_cells=packed(cells),
    )


def _gravest_first(verdict: Row) -> list[Row]:
    return sorted(
        verdict["findings"],
        key=lambda finding: (
            not wording.is_first_failure(finding, verdict),
            finding["action"] != "raise",
            not finding["harmful"],
        ),
    )


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["text"] = lambda text: one_line(text, 2000)
    return environment.from_string((_FILES / name).read_text("utf-8"))
