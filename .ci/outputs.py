"""Run notebooks and store their outputs: python .ci/outputs.py [--slow] NOTEBOOK...

Cells that are not run (`#| gpu`, `#| eval: false`, `#| slow` without --slow) keep their outputs.
"""

import os
import re
import sys
from contextlib import chdir
from pathlib import Path

from execnb.nbio import read_nb, write_nb
from execnb.shell import CaptureShell
from nbdev.clean import clean_nb


def refresh(path: Path, slow: bool) -> None:
    skipped = re.compile(rf"(?m)^# ?\| *(gpu|eval: false{'' if slow else '|slow'})")
    notebook = read_nb(path)
    with chdir(path.parent):
        shell = CaptureShell(path, mpl_format="png")
        shell.run_all(notebook, exc_stop=True, preproc=lambda cell: bool(skipped.search(cell.source)))
    clean_nb(notebook)
    write_nb(notebook, path)


if __name__ == "__main__":
    os.environ["CAPTIONLIB_PROGRESS"] = "0"
    for name in sys.argv[1:]:
        if name != "--slow":
            refresh(Path(name).resolve(), "--slow" in sys.argv)
