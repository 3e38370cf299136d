"""Grade a folder of submitted notebooks: python tools/grade.py FOLDER [--out grades.csv] [--seconds 60]

THIS RUNS THE STUDENTS' CODE, with your rights. Use an account or a container that has nothing to lose.

An exercise earns a point if its answer passes the check in this clone's chapter. Each answer runs in a
process of its own, among the solutions of the other exercises, so one mistake costs one point. Of a
submission, only the answer and the definitions that it uses are run.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from captionlib.core.errors import CaptionlibError, printable
from captionlib.core.files import write_text
from captionlib.core.tables import csv_text
from captionlib.course.exercises import check, course_notebooks, definitions, exercises_in, solved


def judge(chapter: Path, name: str, submission: Path, folder: str, results: Connection) -> None:
    """Send word that the answer is about to run, and then its fault: nothing, if it is right."""
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    answers = definitions(chapter, "markdown").keys() - {name}
    theirs = {key: statement for key, statement in definitions(submission).items() if key not in answers}
    for key in ("exercise", "from_chapter"):
        theirs.pop(key, None)
    results.send("")
    try:
        check(name, solved(chapter, name, changes=theirs))
    except NotImplementedError:
        results.send("not answered")
    except AssertionError as fault:
        results.send(str(fault) or "an assertion failed")
    except Exception as error:
        results.send(f"it raised {type(error).__name__}: {error}")
    else:
        results.send("")


def fault_of(chapter: Path, name: str, submission: Path, seconds: float) -> str:
    """Why an answer earns no point, or nothing if it does."""
    if name not in definitions(submission):
        return "its cell is missing, or has a syntax error"
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.Process(target=judge, args=(chapter, name, submission, folder, sender))
        process.start()
        sender.close()
        try:
            receiver.recv()  # starting Python is not the student's time
            return str(receiver.recv()) if receiver.poll(seconds) else f"it was stopped after {seconds:g} s"
        except EOFError:
            return "it ended its process"
        finally:
            process.kill()
            process.join()


def faults(submission: Path, exercises: dict[str, Path], seconds: float) -> dict[str, str]:
    """The fault of each exercise of the chapters that a notebook is named for, or has stubs of."""
    chapters = {exercises[name] for name in exercises_in(submission).keys() & exercises.keys()}
    chapters |= {chapter for chapter in exercises.values() if chapter.stem in submission.stem}
    ours = {name: chapter for name, chapter in exercises.items() if chapter in chapters}
    return {name: fault_of(chapter, name, submission, seconds) for name, chapter in ours.items()}


def grades(folder: Path, seconds: float) -> Iterator[list[str]]:
    """The headings, and then a row for each notebook."""
    exercises = {name: chapter for chapter in course_notebooks() for name in exercises_in(chapter)}
    found = {}
    for submission in sorted(folder.rglob("*.ipynb")):
        name = submission.relative_to(folder).as_posix()
        if not any(part.startswith((".", "__MACOSX")) for part in name.split("/")):
            print(printable(name, one_line=True), file=sys.stderr)
            try:
                found[name] = faults(submission, exercises, seconds), "it holds no exercise of the course"
            except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
                found[name] = {}, f"it cannot be read as a notebook: {error}"
    if not found:
        raise CaptionlibError(f"There is no notebook in {folder}.")
    columns = [name for name in exercises if any(name in own for own, _ in found.values())]
    yield ["notebook", "points", "out of", *columns, "notes"]
    for name, (own, otherwise) in found.items():
        points = [str(int(not own[column])) if column in own else "" for column in columns]
        notes = (
            "; ".join(f"{key}: {fault[:200]}" for key, fault in own.items() if fault) if own else otherwise
        )
        yield [name, str(points.count("1")), str(len(own)), *points, printable(notes, one_line=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("grades.csv"))
    parser.add_argument("--seconds", type=float, default=60, help="the time allowed for one answer")
    options = parser.parse_args()
    if options.out.exists():
        sys.exit(f"{options.out} exists, and may hold your own marks. Move it, or name another with --out.")
    if "forkserver" in multiprocessing.get_all_start_methods():  # import torch once, and not for every answer
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(["captionlib.course.exercises", "torch._dynamo"])
    try:
        write_text(options.out, csv_text(list(grades(options.folder.resolve(), options.seconds))))
    except CaptionlibError as error:
        sys.exit(str(error))
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
