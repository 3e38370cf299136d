"""Everything that `make test` checks. Each check, and each notebook, counts as one test.

With --slow, the cells flagged `#| slow` run too.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
DIRECTIVES = {"default_exp", "export", "hide", "eval:", "slow", "gpu"}
LINTERS = {
    "types": ["mypy", "captionlib"],
    "format": ["ruff", "format", "--check", "--quiet", "nbs", ".ci", "setup.py"],
    "lint": ["ruff", "check", "--quiet", "nbs", "captionlib", ".ci", "setup.py"],
    "layers": ["lint-imports", "--no-cache"],
}


def failure_of(command: list[str], folder: Path = ROOT) -> str:
    """What a command printed if it failed, and otherwise nothing."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return f"{done.stdout}{done.stderr}(exit status {done.returncode})" if done.returncode else ""


def sources(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("captionlib/**/*.py"), *(root / path.relative_to(ROOT) for path in NOTEBOOKS)]
    return {path.relative_to(root): path.read_bytes() for path in paths}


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


def ignored_directives() -> str:
    """Name the directives that nbdev would ignore in silence: misspelt, or not at the top of their cell."""
    found = []
    for path in NOTEBOOKS:
        cells = json.loads(path.read_bytes())["cells"]
        for lines in (cell["source"] for cell in cells if cell["cell_type"] == "code"):
            for index, line in enumerate(lines):
                if directive := re.match(r"# ?\| *(\S+)", line):
                    on_top = all(re.match(r"# ?\|", above) for above in lines[:index])
                    if directive[1] not in DIRECTIVES or not on_top:
                        found.append(f"{path.relative_to(ROOT)}: {line.strip()}")
    return "\n".join(found)


def static_checks() -> list[bool]:
    with ThreadPoolExecutor(2) as pool:
        jobs = {name: pool.submit(failure_of, command) for name, command in LINTERS.items()}
        jobs |= {"export": pool.submit(stale_files), "directives": pool.submit(ignored_directives)}
    for name, job in jobs.items():
        print(f"FAILED {name}\n{job.result()}" if job.result() else f"ok {name}", flush=True)
    return [not job.result() for job in jobs.values()]


def notebook_checks(slow: bool) -> list[bool]:
    """Run nbdev_test with one thread a worker and a throwaway cache, and say which notebooks passed."""
    with tempfile.TemporaryDirectory() as cache:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        ours = {"CAPTIONLIB_CACHE": cache, "CAPTIONLIB_PROGRESS": "0", "CAPTIONLIB_DEVICE": "cpu"}
        done = subprocess.run(
            ["nbdev_test", "--do_print", "--timing", *(["--flags", "slow"] if slow else [])],
            cwd=ROOT,
            env=os.environ | threads | ours | {"HYPOTHESIS_STORAGE_DIRECTORY": cache},
            capture_output=True,
            text=True,
            check=False,
        )
    print(*re.findall(r"(?m)^.+: \d\d+ secs$", done.stdout), done.stderr, sep="\n")
    completed = set(re.findall(r"(?m)- Completed (.+)$", done.stdout))
    failed = set(done.stderr.partition("Failed On The Following Notebooks")[2].split())
    passed = [str(path) in completed and path.name not in failed for path in NOTEBOOKS]
    return [*passed, False] if done.returncode and all(passed) else passed


def main() -> int:
    started = time.monotonic()
    if not os.environ.get("CAPTIONLIB_DATA"):
        print("CAPTIONLIB_DATA is not set, so the checks on real data are skipped.")
    results = static_checks() + notebook_checks("--slow" in sys.argv)
    print(f"Finished in {time.monotonic() - started:.0f} s.")
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
