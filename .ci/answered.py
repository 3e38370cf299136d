"""Answer a notebook's exercises as a student would, so that running it shows whether the answers are used.

Each stub becomes its solution with a mark, which notes the calls that come from a later cell that the reader
sees. A last cell fails if any answer has had none. Each check is first tried on the variations beside it.
"""

import ast
import json
import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from captionlib.course.exercises import check, definitions, exercises_in, solved

Variation = tuple[str, str]  # a piece of the solution, and what stands in its place


def verify(notebook: Path, name: str, wrong: list[Variation], right: Sequence[Variation] = ()) -> None:
    """Show that a check accepts the solution and its `right` variations, and refuses the `wrong` ones."""
    solution = ast.unparse(definitions(notebook, "markdown")[name])
    assert wrong, f"Give at least one wrong {name}."
    for old, new in (("", ""), *right, *wrong):
        assert old in solution, f"{old!r} is not in the solution:\n{solution}"
        attempt = solved(notebook, name, changes={name: ast.parse(solution.replace(old, new)).body[0]})
        try:
            check(name, attempt)
        except AssertionError as fault:
            assert (old, new) in wrong, f"The check of {name} refuses {new!r} for {old!r}: {fault}"
            assert str(fault), f"The check refuses {new!r} without saying why."
        else:
            assert (old, new) not in wrong, f"The check of {name} accepts {new!r} for {old!r}."


def marked(name: str, solution: ast.stmt) -> str:
    """The source of an answer whose function, or each of whose methods but `__init__`, notes its calls."""
    solution = deepcopy(solution)
    for node in solution.body if isinstance(solution, ast.ClassDef) else [solution]:
        if isinstance(node, ast.FunctionDef) and node.name != "__init__":
            node.body.insert(0, ast.parse(f"_called.add(({name!r}, _seen))").body[0])
    return ast.unparse(solution)


def code(source: str) -> dict[str, Any]:
    return {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "source": source}


def answered(notebook: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(notebook.read_bytes())
    stubs, solutions = exercises_in(notebook), definitions(notebook, "markdown")
    for name in stubs:
        verify(notebook, name, **solved(notebook, f"VARIATIONS_{name}"))
    cells = [code(f"import os\nos.chdir({str(notebook.parent)!r})\n_called = set()")]
    for cell in content["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] != "code":
            continue
        if stub := re.search(r"(?m)^@exercise\n(?:def|class) (\w+)", source):
            source = f"{source[: stub.start()]}@exercise\n{marked(stub[1], solutions[stub[1]])}"
        seen = not stub and "#| hide" not in source
        cells += [code(f"_seen = {seen}"), code(source)]
    unused = f"[name for name in {list(stubs)} if (name, True) not in _called]"
    cells.append(code(f"_unused = {unused}\nassert not _unused, f'No later cell calls {{_unused}}.'"))
    return content | {"cells": cells}
