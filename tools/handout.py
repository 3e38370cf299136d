"""Write the course for students, without its answers: python tools/handout.py [FOLDER]

The folded solutions go, and so do the hidden cells, which hold the checks. The exercises still check
themselves and fall back on their solutions, which they read from the installed package. The solutions and
the answers to the questions are written to FOLDER-key.md, beside the folder.
"""

import ast
import json
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

NBS = Path(__file__).resolve().parent.parent / "nbs"
PAGES = [NBS / "index.ipynb", *sorted(NBS.glob("[0-9][0-9]_*.ipynb"))]
OTHER_PAGE = r"\[([^\]]+)\]\((?!\d\d_|index|https?:|#)([\w./-]+)[\w#-]*\)"  # a link that leaves the handout
SOLUTION = r"(?s)[ ]*<details>\s*<summary>Solution</summary>(.*?)</details>\n?"


def for_students(cell: dict[str, Any]) -> str:
    """A cell's text in the handout, or nothing if the cell goes."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "markdown":
        source = re.sub(SOLUTION, "", source)
        return re.sub(OTHER_PAGE, r"\1 (the project's `nbs/\2`)", source).strip()
    if re.search(r"(?m)^#\| (hide|default_exp)", source):
        return ""
    return source.replace(", same_gradients", "").removeprefix("#| export\n")


def handout(page: Path) -> dict[str, Any]:
    notebook: dict[str, Any] = json.loads(page.read_bytes())
    sources = [(cell, for_students(cell)) for cell in notebook["cells"]]
    return notebook | {"cells": [cell | {"source": source} for cell, source in sources if source]}


def key(page: Path) -> str:
    """A chapter's solutions, and its questions with their answers, as Markdown."""
    cells = json.loads(page.read_bytes())["cells"]
    prose = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    lesson, _, rest = prose.partition("## Questions\n")
    parts = [prose.splitlines()[0]]
    for solution in map(textwrap.dedent, re.findall(SOLUTION, lesson)):
        if code := re.search(r"(?s)```python\n(.*?)```", solution):
            parts.append(f"## `{getattr(ast.parse(code[1]).body[0], 'name', '')}`")
        parts.append(solution.strip())
    questions = re.sub(SOLUTION, lambda answer: answer[1].rstrip() + "\n\n", rest.partition("\n## ")[0])
    return "\n\n".join([*parts, "## Questions", questions.strip()])


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "handout").resolve()
    if taken := [page.name for page in PAGES if (folder / page.name).exists()]:
        sys.exit(f"{folder} already holds {taken[0]}, which may have someone's answers. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for page in PAGES:
        (folder / page.name).write_text(json.dumps(handout(page), indent=1), encoding="utf-8")
    answers = folder.with_name(f"{folder.name}-key.md")
    answers.write_text("\n\n".join(map(key, PAGES[1:])) + "\n", encoding="utf-8")
    print(f"Wrote the index and {len(PAGES) - 1} chapters to {folder}, and their answers to {answers}.")
