"""Packaging. The facts live in settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
parser = ConfigParser()
parser.read(here / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="MIT",
    python_requires=f">={settings['min_python']}",
    packages=[
        *find_packages(include=["captionlib", "captionlib.*"]),
        "captionlib.results",
        "captionlib.chapters",
    ],
    package_dir={
        "captionlib.results": "data/results",  # the chapters draw their tables from these
        "captionlib.chapters": "nbs",  # the handout's checks and solutions are read from these
    },
    package_data={
        "captionlib": [
            "py.typed",
            "report/*.html",
            "captioners/*.md",
            "captioners/bundled/*",
            "captioners/coco/*",
            "captioners/course/*",
            "captioners/general/*",
            "captioners/smolvlm/*",
            "course/pictures/*",
        ],
        "captionlib.results": ["**/*"],
        "captionlib.chapters": ["[0-9][0-9]_*.ipynb", "electives/*.ipynb"],
    },
    install_requires=settings["requirements"].split(),
    extras_require={
        name: settings[f"{name}_requirements"].split()
        for name in ("coco", "onnx", "openvino", "parquet", "lab", "dev")
    },
    entry_points={"console_scripts": ["captionlib = captionlib.cli.main:main"]},
)
