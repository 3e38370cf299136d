"""What `make test-gpu` runs: every decoder, search, stage and precision on a GPU, against the CPU.

Then come the benchmark, and the time of a COCO-sized epoch on generated features. It needs the package
alone: no nbdev, no dataset and no download.

    python .ci/gpu.py                    on the best GPU, in under ten minutes
    python .ci/gpu.py --pretend          on pretend_device.py, with toy sizes for the timings
    python .ci/gpu.py --pretend stages   only the checks whose names hold one of these words
"""

# ruff: noqa: E402

import argparse
import copy
import math
import os
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from runpy import run_path
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from captionlib.features import devices

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("only", nargs="*")
parser.add_argument("--pretend", action="store_true")
ARGUMENTS, CPU = parser.parse_args(), torch.device("cpu")

if ARGUMENTS.pretend:
    from pretend_device import DEVICE, DeviceFault, Pretending

    def named_device():
        return CPU if os.environ["CAPTIONLIB_DEVICE"] == "cpu" else DEVICE

    devices.best_device = named_device  # before the modules below import it
    torch.set_num_threads(1)
else:
    DEVICE = devices.best_device()

from captionlib import Captioner, evaluate, train
from captionlib.captioners.retrieval import Retriever
from captionlib.core.config import flatten, override
from captionlib.core.registry import DECODERS
from captionlib.data.scenes import make_scenes
from captionlib.data.vocabulary import END, START, Vocabulary
from captionlib.decoders.contract import DecoderConfig, build_decoder
from captionlib.decoders.ensemble import EnsembleConfig
from captionlib.decoders.gpt2 import GPT2Config
from captionlib.decoders.smolvlm import SmolVLMConfig
from captionlib.decoders.speedups import speed_up
from captionlib.experiments.coco_study import LSTM, attending
from captionlib.experiments.design import Recipe
from captionlib.experiments.runner import forecast
from captionlib.experiments.trials import Setup
from captionlib.features.batches import Captions, CaptionTable
from captionlib.features.cache import FeatureStore
from captionlib.features.contrastive import ContrastiveModel
from captionlib.features.encoders import EncoderConfig, Features
from captionlib.features.loading import load_encoder
from captionlib.search.config import SearchConfig
from captionlib.search.generate import generate
from captionlib.training.combine import combine
from captionlib.training.config import STAGES, make_config
from captionlib.training.log import format_duration

STAND_INS = run_path(str(Path(__file__).parents[1] / "nbs/tests/stand_ins.py"))
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)
PRECISIONS = ["float32", "bfloat16"] if ARGUMENTS.pretend or devices.has_bfloat16(DEVICE) else ["float32"]
TOLERANCE = {"float32": 0.01, "bfloat16": 0.1}  # relative; CUDA's float32 convolutions keep only ten bits
SIZES = {"hidden": 16, "embedding": 16, "attention": 16, "width": 16, "feed_forward": 16, "heads": 2}
SEARCHES = {
    "greedy": SearchConfig(beam=1, max_words=4),
    "beam": SearchConfig(beam=3, n_best=2, max_words=4, no_repeat_ngram=2),
    "diverse": SearchConfig(beam=4, groups=2, diversity=0.5, max_words=3),
    "sampling": SearchConfig(sample=True, n_best=2, temperature=0.8, top_k=10, top_p=0.9, max_words=3),
}


@contextmanager
def on(device):
    """Have the library choose `device`, with a feature cache of that device's own."""
    with ExitStack() as stack:
        cache_folder = str(FOLDER / f"cache-{device.type}")
        stack.enter_context(
            patch.dict(os.environ, CAPTIONLIB_DEVICE=device.type, CAPTIONLIB_CACHE=cache_folder)
        )
        if ARGUMENTS.pretend and device != CPU:
            stack.enter_context(Pretending())
        yield


def assert_near(found, expected, precision, what):
    found, expected = (torch.as_tensor(one).detach().cpu().float() for one in (found, expected))
    error = float((found - expected).norm() / expected.norm())
    assert error <= TOLERANCE[precision], f"{what} is {error:.2%} away from the CPU's in {precision}"


@cache
def scenes():
    return make_scenes(FOLDER / "scenes", train=6, val=3, test=3)


def tiny(name):
    """The settings of a small decoder of this kind, without dropout, so that no result depends on chance."""
    if name == "ensemble":
        return EnsembleConfig(members=(tiny("gru"), tiny("transformer")))
    if name == "gpt2":
        folder = STAND_INS["tiny_gpt2"](FOLDER / "gpt2")
        return GPT2Config(model=str(folder), dropout=0.0, heads=2, head_width=8)
    if name == "smolvlm":
        return SmolVLMConfig(model=str(STAND_INS["tiny_smolvlm"](FOLDER / "smolvlm", width=12)))
    config = DecoderConfig.choose(name)(name)
    wanted = SIZES | {"dropout": 0.0, "train_projection": True}
    return override(config, {key: value for key, value in wanted.items() if key in flatten(config)})


# Each check raises if the device does not do as the CPU does.


def check_rules():
    """The control: the pretend device must refuse what a GPU refuses."""
    with on(DEVICE):
        ones = torch.ones(2, 2, device=DEVICE)
        with devices.autocast(DEVICE, "bfloat16"):
            assert (ones @ ones).dtype == torch.bfloat16 and (ones @ ones).softmax(0).dtype == torch.float32
        for wrong in (
            lambda: ones + torch.ones(2),
            lambda: torch.ones(2)[ones[0].long()],
            lambda: ones.numpy(),
            lambda: torch.cat([ones, ones.cpu()]),
            lambda: torch.nn.Linear(2, 2)(ones),
            lambda: torch.nn.Linear(2, 2).to(DEVICE)(ones.cpu()),
            lambda: ones.double(),
            lambda: torch.ones(2).to(DEVICE, non_blocking=True),
            lambda: torch.multinomial(ones, 1, generator=torch.Generator()),
            torch.no_grad()(torch.autocast(DEVICE.type, torch.bfloat16)(lambda: ones @ ones)),
        ):
            try:
                wrong()
            except DeviceFault:
                continue
            raise AssertionError("The pretend device let a fault pass.")


def check_encoder(config):
    with on(CPU):
        encoder = load_encoder(config)
        pixels = torch.stack([encoder.read(path) for path in scenes().paths[:2]])
        expected = encoder(pixels)
    for precision in PRECISIONS:
        with on(DEVICE), devices.autocast(DEVICE, precision):
            found = copy.deepcopy(encoder).to(DEVICE)(pixels)
            for part, ours, theirs in zip(Features._fields, found, expected, strict=True):
                assert_near(ours, theirs, precision, f"The {part} feature")


def check_contrastive():
    """Both towers of a small SigLIP, of which one is a vision Transformer."""
    name, few = str(STAND_INS["tiny_contrastive"](FOLDER / "siglip")), scenes()[:2]

    def vectors(device, precision):
        with on(device):
            model = ContrastiveModel(name, precision=precision)
            return torch.cat([model.image_vectors(few.paths), model.text_vectors(few.captions)])

    expected = vectors(CPU, "float32")
    for precision in PRECISIONS:
        assert_near(vectors(DEVICE, precision), expected, precision, "A vector")


def learn_and_search(decoder, features, captions, device, precision):
    """A decoder's loss, its gradients by name, and the captions of every search."""
    decoder, features = copy.deepcopy(decoder).to(device), Features(*(one.to(device) for one in features))
    with devices.autocast(device, precision):
        found = {name: generate(decoder.eval(), features, one, True) for name, one in SEARCHES.items()}
        loss = decoder.train().loss(features, captions)
    loss.backward()
    gradients = {name: one.grad.cpu() for name, one in decoder.named_parameters() if one.grad is not None}
    return loss.item(), gradients, found


def check_decoder(name):
    training = scenes().split("train")[:4]
    vocabulary = Vocabulary.build(training.captions)
    table = CaptionTable(
        [[" ".join(one.captions[0].split()[:words])] * 2 for words, one in enumerate(training, 1)], vocabulary
    )
    _, captions = table.take(list(range(len(table))))
    decoder, grid = build_decoder(tiny(name), len(vocabulary), 12), torch.randn(len(training), 9, 12)
    run = partial(learn_and_search, decoder, Features(grid.mean(1), grid), captions)
    loss, gradients, expected = run(CPU, "float32")

    for precision in PRECISIONS:
        with on(DEVICE):
            our_loss, ours, found = run(DEVICE, precision)
        assert_near(our_loss, loss, precision, "The loss")
        assert ours.keys() == gradients.keys(), f"No gradient reached {gradients.keys() - ours.keys()}."
        flat = (torch.cat([one.flatten() for one in each.values()]) for each in (ours, gradients))
        assert_near(*flat, precision, "The gradient")
        for search, config in SEARCHES.items():
            assert [len(image) for image in found[search]] == [config.n_best] * len(training), search
            assert all(-math.inf < one.logprob <= 0 for image in found[search] for one in image), search
            if not config.sample:  # near ties may be broken either way, so scores are compared, not words
                scores = (
                    [image[0].logprob / (len(image[0].words) + image[0].finished) for image in each[search]]
                    for each in (found, expected)
                )
                assert_near(*scores, precision, f"The score of {search} search")


@cache
def trained(name, device, precision):
    """A run through every stage, and which weights of each of its optimisers ever had a gradient."""
    settings = {f"{stage}.epochs": 1 for stage in STAGES} | {
        "self_critical.samples": 2,
        "adversarial.samples": 2,
    }
    settings |= {f"decoder.{key}": value for key, value in flatten(tiny(name)).items()}
    settings |= {"encoder.size": 32, "encoder.grid": 2, "batch.size": 3, "batch.min_steps": 1}
    settings |= {"train.rate": 1e-3, "search.max_words": 4, "precision": precision}
    reached = {}

    def note(optimiser, *_):
        weights = [one for group in optimiser.param_groups for one in group["params"]]
        reached.setdefault(optimiser, set()).update(
            at for at, one in enumerate(weights) if one.grad is not None
        )

    with on(device), register_optimizer_step_pre_hook(note):
        run = train(scenes(), make_config("demo", settings), out=FOLDER / f"{name}-{device.type}-{precision}")
    return run, list(reached.values())


def check_stages(name, precision):
    (expected, should_learn), (run, learnt) = trained(name, CPU, "float32"), trained(name, DEVICE, precision)
    assert [line["stage"] for line in run.history] == list(STAGES)
    assert learnt == should_learn, "Some weights that learn on the CPU got no gradient."
    assert all(math.isfinite(line["loss"]) for line in run.history)
    for ours, theirs in zip(run.history[:2], expected.history, strict=False):  # the later stages sample
        assert_near(ours["loss"], theirs["loss"], precision, f"The loss of the {ours['stage']} stage")


def check_resuming():
    """A run that is stopped on the device goes on from its checkpoint there."""
    config = override(
        trained("transformer", CPU, "float32")[0].config, {f"{one}.epochs": 0 for one in STAGES[1:]}
    )
    config, out = override(config, {"train.epochs": 2}), FOLDER / "stopped"

    def stop(*_):
        if (out / "history.json").exists():
            raise KeyboardInterrupt

    with on(DEVICE):
        try:
            with register_optimizer_step_pre_hook(stop):
                train(scenes(), config, out=out)
            raise AssertionError("The run was not stopped.")
        except KeyboardInterrupt:
            resumed = train(scenes(), config, out=out)
    with on(CPU):
        expected = train(scenes(), config, out=FOLDER / "unbroken")
    assert_near(resumed.history[1]["loss"], expected.history[1]["loss"], "float32", "The resumed loss")


def check_captioning(precision):
    """A model that was trained on the device captions alike on both, and can be evaluated and combined."""
    run, photos = trained("transformer", DEVICE, precision)[0], scenes().split("test").paths
    with on(CPU):
        expected = Captioner.load(run.folder, precision="float32")(photos)
    with on(DEVICE):
        captioner = Captioner.load(run.folder, precision=precision)
        found = captioner(photos)
        assert captioner.encoder.device.type == DEVICE.type
        assert found[0].attention.shape == (len(found[0].words), 2, 2)
        assert len(evaluate(run, scenes(), metrics=["cider"], precision=precision).ids) == len(photos)
        assert Retriever(captioner.encoder, scenes(), 2)(photos[0]).text
        for average in (False, True):
            both = combine([run, run], out=FOLDER / f"combined-{average}-{precision}", average=average)
            assert Captioner.load(both.folder, precision=precision)(photos[0]).words
    scores = ([one.logprob / (len(one.words) + one.finished) for one in each] for each in (found, expected))
    assert_near(*scores, precision, "The captions' score")


def check_pooled_only():
    """A model without attention is trained and validated without reading a single grid."""
    settings = {f"decoder.{key}": value for key, value in flatten(tiny("lstm")).items()}
    settings |= {"encoder.size": 32, "train.epochs": 1, "batch.min_steps": 1, "search.max_words": 4}
    read, regions = FeatureStore._unpack, set()

    def note(*arguments, **options):
        pooled, grid = read(*arguments, **options)
        regions.add(grid.shape[1])
        return pooled, grid

    with on(DEVICE), patch.object(FeatureStore, "_unpack", note):
        train(scenes(), make_config("demo", settings), out=FOLDER / "pooled")
    assert regions == {0}, f"Grids of {max(regions)} regions were read."


def check_forecast():
    config = override(
        trained("transformer", CPU, "float32")[0].config, {"self_critical.epochs": 0, "adversarial.epochs": 0}
    )
    setup = Setup(scenes(), out=FOLDER, results=FOLDER)
    with on(DEVICE):
        assert forecast(setup.trials([Recipe("tiny", config, config)]), setup.dataset).seconds["tiny"] > 0


# The timings fail only if they cannot run.


def time_benchmark():
    from captionlib.bench import benchmark_table, run_benchmark

    with on(DEVICE):
        print(
            benchmark_table(
                run_benchmark(["beam-lstm"], quick=True) if ARGUMENTS.pretend else run_benchmark()
            )
        )


COCO_CAPTIONS, COCO_WORDS, EPOCH_SECONDS = 5 * 113_287, 9_500, 30


def time_coco_epoch(recipe, precision):
    """The COCO study's batches, with ten words a caption, until the epoch or the time is over."""
    size, seconds = (2, 0) if ARGUMENTS.pretend else (recipe.paper.batch.size, EPOCH_SECONDS)
    steps, done = math.ceil(COCO_CAPTIONS / size), 0
    words = torch.randint(END + 2, COCO_WORDS, (size, 12))
    words[:, 0], words[:, -1] = START, END
    stored = torch.rand(size, 2048).half(), torch.rand(size, 64 if recipe.parents else 1, 2048).half()
    with on(DEVICE):
        decoder = build_decoder(recipe.paper.decoder, COCO_WORDS, 2048).to(DEVICE)
        speed_up(decoder)
        optimiser = torch.optim.AdamW([one for one in decoder.parameters() if one.requires_grad])

        def step():
            features = Features(*(devices.to_device(one, DEVICE).float() for one in stored))
            with devices.autocast(DEVICE, precision):
                loss = decoder.loss(features, Captions(words, torch.arange(size)))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss

        step().item()  # the first step also compiles, allocates and chooses kernels
        started = time.monotonic()
        while not done or (done < steps and time.monotonic() - started < seconds):
            loss, done = step(), done + 1
        assert math.isfinite(loss.item())
    epoch = format_duration((time.monotonic() - started) * steps / done)
    print(f"{epoch} an epoch with no disk to read, from {done:,} of {steps:,} steps")


def all_checks():
    checks = {"rules": check_rules} if ARGUMENTS.pretend else {}
    checks["encoder: builtin"] = partial(check_encoder, EncoderConfig("builtin", size=32, grid=3))
    resnet = EncoderConfig("resnet18", size=64, pretrained=False)
    checks |= {"networks: ResNet": partial(check_encoder, resnet), "networks: SigLIP": check_contrastive}
    checks |= {f"decoder: {name}": partial(check_decoder, name) for name in sorted(DECODERS.names())}
    for precision in PRECISIONS:
        for name in ("transformer", "attention-lstm"):
            checks[f"stages: {name}, {precision}"] = partial(check_stages, name, precision)
        checks[f"captioning: {precision}"] = partial(check_captioning, precision)
    checks |= {"pooled only": check_pooled_only, "resuming": check_resuming}
    checks |= {"forecast": check_forecast, "benchmark": time_benchmark}
    for recipe in (LSTM, attending("lstm")):
        for precision in PRECISIONS:
            checks[f"epoch: {recipe.name}, {precision}"] = partial(time_coco_epoch, recipe, precision)
    return checks


def main() -> int:
    if DEVICE == CPU:
        sys.exit("There is no GPU here that PyTorch can use. --pretend runs the checks without one.")
    os.environ |= {"CAPTIONLIB_PROGRESS": "0", "HF_HUB_OFFLINE": "1"}
    warnings.filterwarnings("error", ".*could not be compiled")
    warnings.filterwarnings("ignore", ".*(ignores its photos|was a loop)")  # as after two steps they do
    print("On a pretend device." if ARGUMENTS.pretend else devices.describe_hardware(DEVICE))
    if "bfloat16" not in PRECISIONS:
        print("Skipped: bfloat16, which this GPU does not have.")
    checks, failed = all_checks(), 0
    if ARGUMENTS.only:
        checks = {
            name: check for name, check in checks.items() if any(word in name for word in ARGUMENTS.only)
        }
    for name, check in checks.items():
        started = time.monotonic()
        torch.default_generator.manual_seed(0)
        try:
            check()
            print(f"ok {name} ({time.monotonic() - started:.1f} s)", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(checks) - failed} passed, {failed} failed")
    return 1 if failed or not checks else 0


if __name__ == "__main__":
    sys.exit(main())
