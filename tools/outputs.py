"""Run notebooks and store their outputs: python tools/outputs.py [--slow] NOTEBOOK...

Cells that are not run (`#| gpu`, `#| eval: false`, `#| slow` without --slow) keep their outputs, and
`#| unstored` cells, which show photos and captions that are not ours to publish, lose theirs.
"""

import base64
import io
import os
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from execnb.nbio import read_nb, write_nb
from execnb.shell import CaptureShell
from nbdev.clean import clean_nb
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
LOCAL = rf"{re.escape(tempfile.gettempdir())}/tmp\w{{8}}/|{re.escape(str(ROOT))}/"  # left off printed paths


def shrink(output: dict[str, Any]) -> None:
    """Store a large picture as JPEG if it holds photos, as shown by that taking under a third of the room."""
    if len(png := "".join(output.get("image/png", ""))) > 100_000:
        buffer = io.BytesIO()
        picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
        picture.save(buffer, "JPEG", quality=88, subsampling=0, optimize=True)
        if len(jpeg := base64.b64encode(buffer.getvalue()).decode()) < len(png) / 3:
            output["image/jpeg"] = jpeg
            del output["image/png"]


def is_about_this_machine(output: dict[str, Any]) -> bool:
    """Whether this is a message about a folder here, such as that its run has already finished."""
    text = "".join(output["text"]) if output.get("name") == "stderr" else ""
    return any(str(folder) in text for folder in (ROOT, Path.home(), tempfile.gettempdir()))


def refresh(path: Path, slow: bool) -> None:
    skipped = re.compile(rf"(?m)^# ?\| *(gpu|eval: false{'' if slow else '|slow'})")
    notebook = read_nb(path)
    for cell in notebook.cells:
        if "outputs" in cell and not skipped.search(cell.source):
            cell["outputs"] = []  # execnb leaves the old ones in a cell that prints nothing
    with chdir(path.parent):
        shell = CaptureShell(path, mpl_format="png")
        shell.run_all(notebook, exc_stop=True, preproc=lambda cell: bool(skipped.search(cell.source)))
    for cell in notebook.cells:
        if re.search(r"(?m)^# ?\| *unstored", cell.source):
            cell["outputs"] = []
        if re.search(r"(?m)^# ?\| *(hide|echo: false)", cell.source):
            cell["metadata"]["jupyter"] = {"source_hidden": True}  # JupyterLab folds it
        if "outputs" in cell:
            cell["outputs"] = [output for output in cell["outputs"] if not is_about_this_machine(output)]
        for output in cell.get("outputs", []):
            shrink(output.get("data", {}))
            for holder, key in ((output, "text"), (output.get("data", {}), "text/plain")):
                if key in holder:
                    holder[key] = re.sub(LOCAL, "", "".join(holder[key])).splitlines(True)
    clean_nb(notebook, allowed_cell_metadata_keys=["jupyter"])
    write_nb(notebook, path)


if __name__ == "__main__":
    os.environ |= {"CAPTIONLIB_PROGRESS": "0", "CAPTIONLIB_RUN": "slow" if "--slow" in sys.argv else ""}
    for name in sys.argv[1:]:
        if name != "--slow":
            refresh(Path(name).resolve(), "--slow" in sys.argv)
