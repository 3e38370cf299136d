"""Time captionlib beside its peers, for the elective on speed.

    python tools/peers.py --peer ImageCaptioning.pytorch > data/results/bench/peers.json

`--peer` is a clone of https://github.com/ruotianluo/ImageCaptioning.pytorch. It needs the extras `onnx` and
`openvino`, and a quiet CPU that has bfloat16. Whatever is compared takes turns, and the median round counts.
"""

import argparse
import compileall
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext, redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import torch

import captionlib
from captionlib import bench
from captionlib.bench import Work, take_turns
from captionlib.cli.main import keep_memory_mapped
from captionlib.course.data import PHOTOS, photo
from captionlib.data.vocabulary import PAD
from captionlib.features.devices import describe_hardware
from captionlib.features.encoders import EncoderConfig
from captionlib.features.extraction import encode_pixels, import_openvino
from captionlib.features.loading import load_encoder

CPU, PRECISIONS, DINOV2 = torch.device("cpu"), ("float32", "bfloat16"), "facebook/dinov2-small"


def rates(works, seconds):
    timed = take_turns(list(works.values()), CPU, 0 if ARGUMENTS.rounds == 1 else seconds, ARGUMENTS.rounds)
    found = dict(zip(works, timed, strict=True))
    print({name: round(rate, 2) for name, rate in found.items()}, file=sys.stderr)
    return found


def under_autocast(run):
    return torch.autocast("cpu", torch.bfloat16)(run)


def peer_model(name):
    """Its Transformer with no encoder layers, or its Att2in, at the sizes of ours."""
    sys.path.insert(0, str(ARGUMENTS.peer))
    models = importlib.import_module("captioning.models")
    ours = bench.DECODERS[name]
    options = argparse.Namespace(
        caption_model="transformer" if name == "transformer" else "att2in2",
        vocab_size=bench.WORDS - 1,
        vocab={str(word): f"word{word}" for word in range(1, bench.WORDS)},
        fc_feat_size=bench.CHANNELS,
        att_feat_size=bench.CHANNELS,
        input_encoding_size=ours.get("width", 512),
        rnn_size=ours.get("feed_forward", 512),
        att_hid_size=512,
        num_layers=ours.get("layers", 1),
        N_enc=0,
        num_att_heads=ours.get("heads"),
        drop_prob_lm=ours["dropout"],
        dropout=ours["dropout"],
        max_length=20,
    )
    return lambda cached: models.setup(argparse.Namespace(**vars(options), cached_transformer=cached))


def peer_works(kind, name):
    works = {}
    for label, wrap in [("peer", lambda run: run), ("peer under autocast", under_autocast)]:
        model = peer_model(name)(cached=kind == "beam").train(kind == "train")
        if kind == "train":
            features, words = bench.random_features(20, CPU), bench.random_captions(20).words
            optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)

            def step(model=model, features=features, words=words, optimiser=optimiser, wrap=wrap):
                optimiser.zero_grad()
                logprobs = wrap(model.forward)(*features, words[:, :-1]).flatten(0, 1)
                torch.nn.functional.nll_loss(logprobs, words[:, 1:].flatten(), ignore_index=PAD).backward()
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
                optimiser.step()

            works[label] = Work(step, len(words))
        else:
            [bias] = (weight for weight in model.parameters() if weight.shape == (bench.WORDS,))
            bias.data[0] = -30
            options = {"beam_size": 3, "sample_n": 1}
            search = partial(model, *bench.random_features(32, CPU), None, opt=options, mode="sample")
            works[label] = Work(torch.no_grad()(wrap(search)), 32)
    return works


def decoders():
    found = {}
    for kind, set_up in [("train", bench.training), ("beam", bench.searching)]:
        for name in bench.DECODERS:
            if ARGUMENTS.only and f"{kind} {name}" not in ARGUMENTS.only:
                continue
            torch.manual_seed(0)
            works = {}
            for precision in PRECISIONS:
                model = bench.random_model(name, "builtin", None, CPU, precision)
                works[precision] = set_up(model, None, False)[0]
            if name in ("transformer", "attention-lstm"):
                works |= peer_works(kind, name)
            found[f"{kind} {name}"] = rates(works, seconds=6)
    return found


class Tokens(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state[:, 1:]


def encoder():
    """DINOv2-S from 8 decoded photos to their patch tokens, and each one's cosine with float32's."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it reports to its maker
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModel

    openvino, threads, folder = import_openvino(), torch.get_num_threads(), ARGUMENTS.graphs
    ours, again, third = (load_encoder(EncoderConfig(DINOV2)) for _ in range(3))
    pixels = torch.stack([ours.read(photo(name)) for name in list(PHOTOS)[:8]])
    x = ((pixels - ours.mean) / ours.std).contiguous()
    stock = Tokens(AutoModel.from_pretrained(DINOV2)).eval().requires_grad_(False)
    if not (folder / "int8.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        graph = openvino.convert_model(torch.export.export(stock, (x,)), input=[tuple(x.shape)])
        openvino.save_model(graph, folder / "dinov2.xml", compress_to_fp16=False)
        torch.onnx.export(stock, (x,), folder / "float32.onnx", input_names=["x"], dynamo=True)
        quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx", op_types_to_quantize=["MatMul"])

    def onnx(name):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next in turn
        session = onnxruntime.InferenceSession(folder / f"{name}.onnx", options)
        return lambda: session.run(None, {"x": x.numpy()})[0]

    settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(folder / "dinov2.xml", "CPU", settings)

    def library(encoder, precision, backend):
        with patch.dict(os.environ, CAPTIONLIB_BACKEND=backend):
            return encode_pixels(encoder, pixels, precision=precision)[1]

    runs = {
        "transformers, float32": partial(stock, x),
        "transformers, under autocast": under_autocast(partial(stock, x)),
        "ONNX Runtime, float32": onnx("float32"),
        "ONNX Runtime, int8": onnx("int8"),
        "OpenVINO, bfloat16": lambda: compiled(x.numpy())[0],
        "captionlib, float32": partial(library, ours, "float32", "torch"),
        "captionlib, bfloat16": partial(library, again, "bfloat16", "torch"),
        "captionlib, bfloat16, OpenVINO back end": partial(library, third, "bfloat16", "openvino"),
    }
    last = {}
    works = {name: Work(lambda name=name: last.update({name: runs[name]()}), len(x)) for name in runs}
    found, exact = rates(works, seconds=30), last["transformers, float32"]
    cosines = {name: torch.cosine_similarity(torch.as_tensor(last[name]).float(), exact, 2) for name in runs}
    return {name: {"rate": found[name], "cosine": cosines[name].mean().item()} for name in runs}


def start():
    """Seconds for a new process to caption one photo, with the package compiled as pip leaves it."""
    with tempfile.TemporaryDirectory() as name:

        def work(*arguments):
            command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": ""}
            options = {"cwd": name, "env": environment, "capture_output": True, "check": True}
            return Work(partial(subprocess.run, command, **options), 1)

        package = shutil.copytree(Path(captionlib.__file__).parent, Path(name, "captionlib"))
        compileall.compile_dir(package, quiet=1)
        works = {"import torch": work("-c", "import torch")}
        works["captionlib"] = work("-m", "captionlib", "caption", photo("dog"))
        return {label: 1 / rate for label, rate in rates(works, seconds=0).items()}


def cpu_time():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


if __name__ == "__main__":
    parts = {"encoder": encoder, "decoders": decoders, "start": start}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--graphs", type=Path, default="runs/peers", help="where the peers' exports are kept")
    parser.add_argument("--rounds", type=int, default=3, help="the least number")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--only", nargs="+", help="of the decoders' rows, such as 'train transformer'")
    ARGUMENTS = parser.parse_args()
    warnings.simplefilter("ignore")
    keep_memory_mapped()
    clock = patch("captionlib.bench.time", perf_counter=cpu_time) if ARGUMENTS.cpu_time else nullcontext()
    with clock, redirect_stdout(sys.stderr):
        report = {part: parts[part]() for part in ARGUMENTS.parts}
    about = {
        "hardware": describe_hardware(CPU),
        "clock": "CPU time" if ARGUMENTS.cpu_time else "wall time",
        "versions": {name: version(name) for name in ("transformers", "onnxruntime", "openvino")},
    }
    print(json.dumps(about | report, indent=1))
