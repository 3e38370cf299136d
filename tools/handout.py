"""Write a copy of the chapters without solutions: python tools/handout.py [FOLDER]

The folded solutions go, and so do the cells that test them. A library cell that would give an answer away
(`#| solution`) becomes an import of what it defines, so the copy still runs from top to bottom.
"""

import ast
import json
import re
import sys
from pathlib import Path
from typing import Any

NBS = Path(__file__).resolve().parent.parent / "nbs"


def for_students(cell: dict[str, Any], module: str) -> str:
    """A cell's text in the handout, or nothing if the cell goes."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        source = re.sub(r"(?s)[ ]*<details>\s*<summary>Solution</summary>.*?</details>\n?", "", source)
        return re.sub(r"\[([^\]]+)\]\((?!\d\d_|https?:|#)[\w./#-]+\)", r"\1", source).strip()
    if re.search(r"(?m)^#\| hide", source):
        return ""
    if re.search(r"(?m)^#\| solution", source):
        names = [part.name for part in ast.parse(source).body if hasattr(part, "name")]
        return f"from captionlib.{module} import {', '.join(names)}  # read it after the exercise"
    return source


def handout(chapter: Path) -> dict[str, Any]:
    notebook: dict[str, Any] = json.loads(text := chapter.read_text(encoding="utf-8"))
    module = "".join(re.findall(r"#\| default_exp ([\w.]+)", text))
    sources = [(cell, for_students(cell, module)) for cell in notebook["cells"]]
    return notebook | {"cells": [cell | {"source": source} for cell, source in sources if source]}


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "handout")
    chapters = sorted(NBS.glob("[0-9][0-9]_*.ipynb"))
    if taken := [chapter.name for chapter in chapters if (folder / chapter.name).exists()]:
        sys.exit(f"{folder} already holds {taken[0]}, which may have someone's answers. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for chapter in chapters:
        (folder / chapter.name).write_text(json.dumps(handout(chapter), indent=1), encoding="utf-8")
    print(f"Wrote {len(chapters)} chapters to {folder}.")
