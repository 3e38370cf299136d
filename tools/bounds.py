"""What `make test-bounds` runs: the notebooks, with the oldest requirements that settings.ini allows.

Every `name>=1.2` there is installed as exactly `name==1.2`, in an environment of its own, `.venv-bounds`.

    python tools/bounds.py                        every notebook
    python tools/bounds.py .ci/gpu.py --pretend   another script instead, with its arguments
"""

import configparser
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-bounds"


def oldest_versions() -> list[str]:
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    return [one.replace(">=", "==") for one in settings["DEFAULT"]["requirements"].split() if ">=" in one]


def main() -> int:
    pins, scripts = oldest_versions(), ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
    print("At the bounds:", *pins, flush=True)
    if not ENVIRONMENT.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "-e", ".[dev,coco,onnx]", *pins]
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    for arguments in (install, sys.argv[1:] or [".ci/checks.py", "--no-lint"]):
        if status := subprocess.call([scripts / "python", *arguments], cwd=ROOT, env=environment):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
