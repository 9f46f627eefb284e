"""One HTML file that holds the verdict, its data and plotly.js."""

from __future__ import annotations

import base64
import json
import zlib
from importlib.resources import files

import jinja2

from opwatch.analysis.database import Row
from opwatch.analysis.folder import Folder
from opwatch.analysis.report import layers, series, wording
from opwatch.analysis.wording import one_line
from opwatch.encoding import plain

MOST_BYTES = 10_000_000
MOST_FINDINGS, MOST_HOPS, MOST_WARNINGS, MOST_QUANTIZED = 500, 50, 200, 2000
UNNEEDED = ("fingerprint", "shape", "dtype", "call", "loss_scale")


def render(folder: Folder, verdict: Row) -> bytes:
    database = folder.database
    database.progress.stage("drawing the steps")
    lines = {
        "timeline": series.timeline(database, len(folder.ranks)),
        "balance": series.balance(database),
    }
    detail = 1.0
    while len(page := _render(folder, verdict, lines, detail)) >= MOST_BYTES and detail > 0.01:
        detail /= 2
    return page


def _render(folder: Folder, verdict: Row, lines: Row, detail: float) -> bytes:
    from plotly.offline import get_plotlyjs

    axes, cells = layers.heat_map(folder.database, detail) or (None, b"")
    quantized = verdict["quantization"][: int(MOST_QUANTIZED * detail)]
    data = lines | {
        "layers": axes,
        "culprit": ((verdict["first_failure"] or {}).get("finding") or {}).get("module"),
        "histograms": axes and layers.histograms(folder.database, len(axes["tensors"]), detail),
        "quantization": [layer | {"format": wording.quant_format(layer)} for layer in quantized],
    }
    folder.database.progress.stage("writing the page")
    assets = files(__package__) / "page_files"
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["text"] = lambda text: one_line(text, 2000)
    template = environment.from_string((assets / "page.html").read_text("utf-8"))
    return template.render(
        verdict=verdict,
        wording=wording,
        name=folder.path.absolute().name,
        findings=verdict["findings"][: int(MOST_FINDINGS * detail)],
        warnings=verdict["warnings"][: int(MOST_WARNINGS * detail)],
        most_hops=MOST_HOPS,
        data=data,
        packed_data=_packed(json.dumps(plain(data), separators=(",", ":")).encode()),
        packed_cells=_packed(cells),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), (assets / "page.js").read_text("utf-8")],
    ).encode()


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 4)).decode()
