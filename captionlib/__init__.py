"""An image-captioning library, written as a course in notebooks.

Names are imported on first use, so that scoring and the command line's help never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Caption",
    "Captioner",
    "CaptionlibError",
    "CaptionlibWarning",
    "Dataset",
    "Decoder",
    "Encoder",
    "Example",
    "Metric",
    "Retriever",
    "Run",
    "RunConfig",
    "Scores",
    "combine",
    "compare",
    "compare_systems",
    "download",
    "evaluate",
    "explore",
    "export_onnx",
    "find",
    "finish",
    "load_dataset",
    "register",
    "reproduce",
    "review",
    "score",
    "train",
    "write_report",
]

if TYPE_CHECKING:
    from .captioners.caption import Caption
    from .captioners.captioner import Captioner
    from .captioners.onnx import export_onnx
    from .captioners.retrieval import Retriever
    from .core.errors import CaptionlibError, CaptionlibWarning
    from .data.dataset import Dataset, Example
    from .data.download import download
    from .data.load import load_dataset
    from .decoders.contract import Decoder, register
    from .evaluation.evaluate import score
    from .experiments.report import reproduce
    from .features.encoders import Encoder
    from .metrics.catalogue import Metric
    from .metrics.compare import compare
    from .metrics.results import Scores
    from .report.comparison import compare_systems
    from .report.explorer import explore
    from .report.finding import find
    from .report.page import write_report
    from .report.review import review
    from .training.combine import combine
    from .training.config import RunConfig
    from .training.evaluate import evaluate
    from .training.run import Run
    from .training.train import finish, train
else:
    _HOMES = {
        "Caption": "captioners.caption",
        "Captioner": "captioners.captioner",
        "CaptionlibError": "core.errors",
        "CaptionlibWarning": "core.errors",
        "Dataset": "data.dataset",
        "Decoder": "decoders.contract",
        "Encoder": "features.encoders",
        "Example": "data.dataset",
        "Metric": "metrics.catalogue",
        "Retriever": "captioners.retrieval",
        "Run": "training.run",
        "RunConfig": "training.config",
        "Scores": "metrics.results",
        "combine": "training.combine",
        "compare": "metrics.compare",
        "compare_systems": "report.comparison",
        "download": "data.download",
        "evaluate": "training.evaluate",
        "explore": "report.explorer",
        "export_onnx": "captioners.onnx",
        "find": "report.finding",
        "finish": "training.train",
        "load_dataset": "data.load",
        "register": "decoders.contract",
        "reproduce": "experiments.report",
        "review": "report.review",
        "score": "evaluation.evaluate",
        "train": "training.train",
        "write_report": "report.page",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'captionlib' has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
