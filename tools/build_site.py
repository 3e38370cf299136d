"""Build the website in _docs/: the notebooks with their stored outputs, and the two reference pages.

Quarto works on a copy, and runs no cell. Name some notebooks, such as nbs/index.ipynb, to build only those.
"""

import ast
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from captionlib.cli.main import commands

ROOT = Path(__file__).resolve().parent.parent
NBS, SITE = ROOT / "nbs", ROOT / "_docs"
INDEX = NBS / "index.ipynb"
WITHOUT_METHODS = {"References", "Setup"}
STYLE = """
.cell-output-display { overflow-x: auto; }
pre, pre.sourceCode { font-size: 0.75rem; }
.cell-output-display table { width: auto; }
.cell-output-display img { max-width: 100%; height: auto; }
.cell-output pre code { white-space: pre-wrap; }
p code, li code { white-space: pre-wrap !important; }
col { width: auto !important; }
math[display="block"] { margin: 1em 0; overflow-x: auto; }
strong a { font-weight: inherit; }
details { margin-bottom: 1em; }
"""


def cells_of(notebook: Path) -> list[dict[str, Any]]:
    cells = json.loads(notebook.read_bytes())["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells]


def titled(title: str, text: str) -> str:
    return f"---\ntitle: {title}\n---\n\n{text}"


def within_site(text: str, folder: Path, pages: list[Path]) -> str:
    """Markdown whose links to files that the site lacks have become plain text."""
    return re.sub(
        r"\[([^\]]+)\]\(([^):#]+\.(?:ipynb|md|py))(#[^)]*)?\)",
        lambda link: link[0] if (folder / link[2]).resolve() in pages else link[1],
        text,
    )


def make_static(output: dict[str, Any]) -> None:
    """Drop a widget, which needs a kernel, and wrap HTML, for which Quarto would load remote scripts."""
    output.pop("application/vnd.jupyter.widget-view+json", None)
    if html := output.pop("text/html", None):
        output["text/markdown"] = ["```{=html}\n", *html, "\n```"]


def fold_label(cell: dict[str, Any]) -> str:
    """What stands in place of a code cell until the reader opens it, or nothing if it is not folded."""
    source = cell["source"]
    if "#| export" in source and "#| echo: false" in source:
        return "The details"
    statements = ast.parse(source).body
    if statements and all(isinstance(node, ast.Import | ast.ImportFrom) for node in statements):
        return "Imports"
    return ""


def shown_cells(notebook: Path, pages: list[Path]) -> Iterator[dict[str, Any]]:
    """The cells that a reader sees. Quarto would take nbdev's directives for its own, so they change."""
    for cell in cells_of(notebook):
        if re.search(r"(?m)^#\| hide", cell["source"]):
            continue
        if cell["cell_type"] == "markdown":
            text = within_site(cell["source"].removeprefix("#| export\n"), notebook.parent, pages)
        else:
            text = re.sub(r"(?m)^#\| default_exp (\S+)", r"# The module captionlib.\1", cell["source"])
            if label := fold_label(cell):
                text = re.sub(r"(?m)^#\| echo: false\n", "", text)
            text = re.sub(r"(?m)^#\| (?!echo: false)", "# ", text)
            if label:
                text = f"#| code-fold: true\n#| code-summary: {label}\n{text}"
            for output in cell["outputs"]:
                make_static(output.get("data", {}))
        yield cell | {"source": text.splitlines(keepends=True)}


def describe(node: ast.FunctionDef | ast.ClassDef, lines: list[str]) -> str:
    """A definition's signature, or a class's fields, as they are written; then its docstring."""
    first = min(part.lineno for part in [node, *node.decorator_list])
    head = lines[first - 1 : node.body[0].lineno - 1]
    if isinstance(node, ast.ClassDef):
        for part in node.body:
            if isinstance(part, ast.AnnAssign) and not ast.unparse(part.target).startswith("_"):
                head += lines[part.lineno - 1 : part.end_lineno]
            elif isinstance(part, ast.FunctionDef) and part.name == "__init__":
                head += lines[part.lineno - 1 : part.body[0].lineno - 1]
    code = textwrap.dedent("\n".join(head)).rstrip().removesuffix(":")
    return f"```python\n{code}\n```\n\n{ast.get_docstring(node) or ''}\n"


def api_entry(module: str, name: str) -> Iterator[str]:
    source = inspect.getsource(sys.modules[getattr(import_module(module), name).__module__])
    lines = source.splitlines()
    node = next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    notebook = re.findall(r"File to edit: \S*?nbs/(\S+\.ipynb)", source)[0]
    yield f"### {name} {{#{module}.{name}}}\n\n{describe(node, lines)}\nBuilt in [{notebook}]({notebook}).\n"
    if name == "Captioner":  # which inherits its call
        yield from methods_of(
            name, inspect.getsource(import_module("captionlib.captioners.base")), "BaseCaptioner"
        )
    if isinstance(node, ast.ClassDef) and name not in WITHOUT_METHODS:
        yield from methods_of(name, source, name)


def methods_of(name: str, source: str, owner: str) -> Iterator[str]:
    node = next(node for node in ast.parse(source).body if getattr(node, "name", None) == owner)
    for method in node.body:
        public = isinstance(method, ast.FunctionDef) and re.match("[a-z]|__call__", method.name)
        if public and ast.get_docstring(method):
            yield f"#### `{name}.{method.name}`\n\n{describe(method, source.splitlines())}"


def api_page() -> str:
    """Every name in the index's table of the public interface."""
    prose = "\n".join(cell["source"] for cell in cells_of(INDEX))
    parts = ["The names of [the public interface](index.ipynb#the-public-interface), by module.\n"]
    for module, names in re.findall(r"(?m)^\| `(captionlib[\w.]*)` \|(.*?)\|", prose):
        if f"## {module}\n" not in parts:
            parts.append(f"## {module}\n")
        for name in re.findall(r"\w+", names):
            parts += api_entry(module, name)
    return "\n".join(parts)


def command_help(command: click.Command, name: str, parent: click.Context | None = None) -> Iterator[str]:
    context = click.Context(command, parent, name, terminal_width=88, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child_name, child in getattr(command, "commands", {}).items():
        yield from command_help(child, child_name, context)


def contents_of(folder: Path, pages: list[Path]) -> Iterator[Any]:
    """A folder's part of the sidebar: its own pages, and then a section for each folder in it."""
    yield from (page.relative_to(NBS).as_posix() for page in pages if page.parent == folder)
    for child in sorted({parent for page in pages for parent in page.parents if parent.parent == folder}):
        yield {"section": child.name.capitalize(), "contents": list(contents_of(child, pages))}


def quarto_config(pages: list[Path]) -> dict[str, Any]:
    contents = ["index.ipynb", *contents_of(NBS, [page for page in pages if page != INDEX])]
    sidebar = {"collapse-level": 1, "contents": [*contents, "api.md", "commands.md"]}
    return {
        "project": {"type": "website"},
        "website": {"title": "captionlib", "page-navigation": True, "sidebar": sidebar},
        "execute": {"enabled": False},
        "format": {
            "html": {
                "from": "markdown+lists_without_preceding_blankline-citations",
                "toc": True,
                "css": "style.css",
                "html-math-method": "mathml",  # needs no connection
                "grid": {"body-width": "1000px", "margin-width": "200px"},
            }
        },
    }


def main() -> int:
    chosen = [Path(name).resolve() for name in sys.argv[1:]] or NBS.glob("**/*.ipynb")
    left_out = {"tests", ".ipynb_checkpoints"}
    pages = sorted({INDEX, *(page for page in chosen if left_out.isdisjoint(page.relative_to(NBS).parts))})
    files = {
        "_quarto.yml": json.dumps(quarto_config(pages), indent=1),
        "style.css": STYLE,
        "api.md": titled("Python reference", within_site(api_page(), NBS, pages)),
        "commands.md": titled("Command reference", "\n".join(command_help(commands, "captionlib"))),
    }
    for page in pages:
        notebook = json.loads(page.read_bytes()) | {"cells": list(shown_cells(page, pages))}
        files[str(page.relative_to(NBS))] = json.dumps(notebook)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text, encoding="utf-8")
        for picture in NBS.glob("*/*.png"):
            copy = Path(folder, picture.relative_to(NBS))
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(picture, copy)
        if status := subprocess.run(["quarto", "render"], cwd=folder, check=False).returncode:
            return status
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(Path(folder, "_site"), SITE)
    print(f"Open {SITE / 'index.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
