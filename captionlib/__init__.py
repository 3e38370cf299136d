"""An image-captioning library, written as a course in notebooks.

Names are imported on first use, so that scoring and the command line's help never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["Captioner", "CaptionlibError", "Run", "evaluate", "finish", "load_dataset", "score", "train"]

if TYPE_CHECKING:
    from .captioners.captioner import Captioner
    from .core.errors import CaptionlibError
    from .data.load import load_dataset
    from .evaluation.evaluate import score
    from .training.evaluate import evaluate
    from .training.train import finish
    from .training.run import Run
    from .training.train import train
else:
    _HOMES = {
        "Captioner": "captioners.captioner",
        "CaptionlibError": "core.errors",
        "Run": "training.run",
        "evaluate": "training.evaluate",
        "finish": "training.train",
        "load_dataset": "data.load",
        "score": "evaluation.evaluate",
        "train": "training.train",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'captionlib' has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
