"""Writes the generated parts of docs/reference/: the settings, the commands and the Python API.

Run it as `.venv/bin/python scripts/update_docs.py` after you change one of those.
"""

from pathlib import Path

from reference import commands, python_api, settings

FOLDER = Path(__file__).parents[1] / "docs/reference"
MARKER = "<!-- scripts/update_docs.py writes the rest of this page. -->\n"


def pages() -> dict[Path, str]:
    """Return the text that each of these pages should have."""
    writers = {"configuration.md": settings, "commands.md": commands, "python-api.md": python_api}
    return {
        FOLDER / name: (FOLDER / name).read_text(encoding="utf-8").partition(MARKER)[0]
        + MARKER
        + writer.written()
        for name, writer in writers.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
