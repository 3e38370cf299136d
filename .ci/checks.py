"""Everything that `make test` checks. Each check, and each notebook, counts as one test.

A check that lacks its data or a download counts as skipped, and so does each cell flagged `#| slow` or
`#| gpu`. With --slow, the slow cells run too. With --no-lint, the linters are left out. Given the paths of
some notebooks, it runs just those.
"""

import ast
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
DIRECTIVES = {"default_exp", "export", "hide", "echo:", "eval:", "slow", "gpu", "unstored"}
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
WORKERS = multiprocessing.get_context("forkserver")  # which imports torch once for all the notebooks
PATIENCE = 3600  # seconds for one notebook
Check = Callable[[], str]  # gives what went wrong, or nothing
LINTERS = {
    "types": ["mypy", "captionlib"],
    "format": ["ruff", "format", "--check", "--quiet", "nbs", ".ci", "tools", "setup.py"],
    "lint": ["ruff", "check", "--quiet", "nbs", "captionlib", ".ci", "tools", "setup.py"],
    "layers": ["lint-imports", "--no-cache"],
}


def failure_of(command: list[str], folder: Path = ROOT) -> str:
    """What a command printed if it failed, and otherwise nothing."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return f"{done.stdout}{done.stderr}(exit status {done.returncode})" if done.returncode else ""


def sources(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("captionlib/**/*.py"), *(root / path.relative_to(ROOT) for path in NOTEBOOKS)]
    return {path.relative_to(root): path.read_bytes() for path in paths if path.name != "_modidx.py"}


def stale_files() -> str:
    """Clean and export a copy of the notebooks from nothing, and name the files that differ from ours."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "nbs", copy / "nbs")
        (copy / "captionlib").mkdir()
        for name in ("settings.ini", "captionlib/__init__.py"):
            shutil.copy(ROOT / name, copy / name)
        if failure := failure_of(["nbdev_clean"], copy) or failure_of(["nbdev_export"], copy):
            return failure
        ours, fresh = sources(ROOT), sources(copy)
    stale = sorted(str(path) for path in ours | fresh if ours.get(path) != fresh.get(path))
    return f"Run `make export`, and delete modules that have no notebook: {', '.join(stale)}" if stale else ""


def cells_of(kind: str) -> Iterator[tuple[Path, str, dict[str, Any]]]:
    """Every cell of one kind, with its notebook and its text."""
    for path in NOTEBOOKS:
        for cell in json.loads(path.read_bytes())["cells"]:
            if cell["cell_type"] == kind:
                yield path.relative_to(ROOT), "".join(cell["source"]), cell


def ignored_directives() -> str:
    """Name the directives that nbdev would ignore in silence: misspelt, or not at the top of their cell."""
    found = []
    for path, source, _ in cells_of("code"):
        lines = source.splitlines()
        for index, line in enumerate(lines):
            if directive := re.match(r"# ?\| *(\S+)", line):
                on_top = all(re.match(r"# ?\|", above) for above in lines[:index])
                if directive[1] not in DIRECTIVES or not on_top:
                    found.append(f"{path}: {line.strip()}")
    return "\n".join(found)


def unsafe_cells() -> str:
    """Name the long cells that Jupyter's "Run All" would run, and the outputs that may not be stored."""
    found = []
    for path, source, cell in cells_of("code"):
        if re.search(r"(?m)^# ?\| *(slow|gpu)", source):
            work = [part for part in ast.parse(source).body if not isinstance(part, DEFINITIONS)]
            if not all(isinstance(part, ast.If) and "may_run(" in ast.unparse(part.test) for part in work):
                found.append(f"{path}: cell {cell['id']} must stand under `if may_run(...)`")
        if re.search(r"(?m)^# ?\| *unstored", source) and cell["outputs"]:
            found.append(f"{path}: cell {cell['id']} is marked unstored, but has outputs")
        if "Traceback" in json.dumps(cell["outputs"]):  # one raised while drawing a value fails no test
            found.append(f"{path}: cell {cell['id']} has stored an error")
    return "\n".join(found)


def dead_links() -> str:
    """Name the links, in the notebooks and the README, to files that do not exist."""
    texts = [(path, source) for path, source, _ in cells_of("markdown")]
    texts.append((Path("README.md"), (ROOT / "README.md").read_text(encoding="utf-8")))
    return "\n".join(
        f"{path}: {target}"
        for path, text in texts
        for target in re.findall(r"\]\(([\w./-]+)[)#]", re.sub(r"(?s)```.*?```|`.*?`|\$.*?\$", "", text))
        if not (ROOT / path.parent / target).exists()
    )


def unanswered_questions() -> str:
    """Name the chapters' numbered questions that have no folded answer."""
    return "\n".join(
        f"{path}: {question[:60]}"
        for path, source, _ in cells_of("markdown")
        for section in re.findall(r"(?ms)^## Questions\n(.*?)(?=^## |\Z)", source)
        for question in re.split(r"(?m)^(?=\d+\. )", section)[1:]
        if path.name[0].isdigit() and "<summary>Solution</summary>" not in question
    )


def run_notebook(path: Path, flags: list[str], log: Path) -> None:
    """What `nbdev_test` does with one notebook, in a process that has no other, printing to `log`."""
    from nbdev.test import test_nb

    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # as in a kernel
    if '"@exercise\\n"' in path.read_text(encoding="utf-8"):
        from answered import answered

        log.with_name(path.name).write_text(json.dumps(answered(path)), encoding="utf-8")
        path = log.with_name(path.name)
    passed, _ = test_nb(path, skip_flags=flags)
    sys.exit(not passed)


def notebook_failure(path: Path, flags: list[str]) -> str:
    """What a notebook printed if it failed, crashed or hung, and otherwise nothing."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        process = WORKERS.Process(target=run_notebook, args=(path, flags, log))
        process.start()
        process.join(PATIENCE)
        if process.is_alive():
            process.kill()
            return f"It was stopped after {PATIENCE} s."
        printed = log.read_text(encoding="utf-8", errors="replace")
    return f"{printed}(exit status {process.exitcode})" if process.exitcode else ""


def flagged_cells(notebooks: list[Path], flags: list[str]) -> list[str]:
    """A line for each cell that a flag keeps from running."""
    return [
        f"{path}: cell {cell['id']} is flagged {flag}."
        for path, source, cell in cells_of("code")
        for flag in flags
        if ROOT / path in notebooks and re.search(rf"(?m)^# ?\| *{flag}", source)
    ]


def static_checks(lint: bool) -> dict[str, Check]:
    commands = {"pretend device": [sys.executable, ".ci/gpu.py", "--pretend"]} | (LINTERS if lint else {})
    return {name: partial(failure_of, command) for name, command in commands.items()} | {
        "export": stale_files,
        "directives": ignored_directives,
        "cells": unsafe_cells,
        "links": dead_links,
        "questions": unanswered_questions,
    }


def passes(name: str, check: Check) -> bool:
    started = time.monotonic()
    failure = check()
    line = f"{name} ({time.monotonic() - started:.0f} s)"
    print(f"FAILED {line}\n{failure}" if failure else f"ok {line}", flush=True)
    return not failure


def isolate(cache: str, skips: Path, slow: bool) -> None:
    """Give every notebook one thread, the CPU and a throwaway cache."""
    ours = {"CACHE": cache, "PROGRESS": "0", "DEVICE": "cpu", "SKIPS": str(skips), "RUN": "slow" * slow}
    os.environ |= {f"CAPTIONLIB_{name}": value for name, value in ours.items()}
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = cache
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to its maker otherwise
    WORKERS.set_forkserver_preload(["torch._dynamo", "timm", "matplotlib.figure", "nbdev.test", "pytest"])


def main() -> int:
    started, slow = time.monotonic(), "--slow" in sys.argv
    named = [Path(argument).resolve() for argument in sys.argv[1:] if not argument.startswith("--")]
    notebooks, flags = named or NOTEBOOKS, ["gpu"] if slow else ["gpu", "slow"]
    checks = {} if named else static_checks("--no-lint" not in sys.argv)
    checks |= {str(path.relative_to(ROOT)): partial(notebook_failure, path, flags) for path in notebooks}
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        (skips := Path(cache, "skips.txt")).touch()
        isolate(cache, skips, slow)
        results = dict(zip(checks, pool.map(passes, checks, checks.values()), strict=True))
        skipped = skips.read_text(encoding="utf-8").splitlines() + flagged_cells(notebooks, flags)
    failed = [name for name, passed in results.items() if not passed]
    for line in [*(f"skipped: {why}" for why in sorted(skipped)), *(f"failed: {name}" for name in failed)]:
        print(line)
    print(f"Finished in {time.monotonic() - started:.0f} s.")
    print(f"{len(results) - len(failed)} passed, {len(failed)} failed, {len(skipped)} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
