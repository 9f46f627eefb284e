"""Write the generated parts of the manual. tests/docs fails when they are stale."""

from pathlib import Path

from references import ROOT, api, architecture, benchmarks, models
from references.markdown import filled

DOCS = ROOT / "docs"


def pages() -> dict[Path, str]:
    whole = {"config_reference.md": models.config_page(), "event_reference.md": models.event_page()}
    parts = {
        "api.md": {"names": api.body()},
        "architecture.md": {"states": architecture.states(), "patches": architecture.patches()},
        "benchmarks.md": benchmarks.results(),
    }
    found = {DOCS / name: "\n\n".join(blocks) + "\n" for name, blocks in whole.items()}
    return found | {DOCS / name: filled(DOCS / name, **each) for name, each in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"wrote {path.relative_to(ROOT)}")
