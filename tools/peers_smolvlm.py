"""Time the default model beside transformers and llama.cpp, for the elective on speed.

    python tools/peers_smolvlm.py data/varied data/small-coco --gguf gguf > data/results/bench/smolvlm.json

The first folder has `photos/`, and `subjects.json` with a pattern for each. `--gguf` has the model as
llama.cpp's convert_hf_to_gguf.py writes it (bf16.gguf, f32.gguf, and mmproj-*.gguf from --mmproj), with
`size.longest_edge` set to 0 in preprocessor_config.json, so that it too takes one view. llama-server must
be on the PATH. Each contender has a process of its own, and is timed after it has loaded and seen one photo.
It needs the extras `dev` and `openvino`, and a quiet CPU that has bfloat16.
"""

import argparse
import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch
from PIL import Image

from captionlib import Captioner, load_dataset, score
from captionlib.cli.main import keep_memory_mapped
from captionlib.data.images import load_image
from captionlib.decoders.smolvlm import SmolVLMConfig
from captionlib.features.devices import describe_hardware, peak_memory
from captionlib.features.encoders import Features
from captionlib.features.extraction import encode_photos

PROMPT, TOKENS = SmolVLMConfig.prompt, 64


def ours(stack, precision, backend="torch"):
    os.environ["CAPTIONLIB_BACKEND"] = backend
    model = Captioner.load(precision=precision)
    return lambda photos: [one.verbatim for one in model(photos, max_words=TOKENS)]


def square(photo):
    return load_image(photo).resize((512, 512), Image.Resampling.LANCZOS)


def by_transformers(stack, precision, attention="sdpa", batch=32, defaults=False):
    import transformers

    folder, dtype = SmolVLMConfig().folder, getattr(torch, precision)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention
    )
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=defaults)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def caption(photos):
        said = []
        for start in range(0, len(photos), batch):
            images = [[load_image(one) if defaults else square(one)] for one in photos[start : start + batch]]
            inputs = processor(
                text=[text] * len(images), images=images, do_resize=defaults, return_tensors="pt"
            )
            tokens = model.generate(**inputs.to(dtype=dtype), do_sample=False, max_new_tokens=TOKENS)
            said += processor.batch_decode(
                tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
            )
        return said

    return caption


def by_llama_cpp(stack, weights, mmproj):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -np 16 -c 8192 -t {torch.get_num_threads()}".split()
    command = ["llama-server", "-m", weights, "--mmproj", mmproj, *options]
    server = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    )
    stack.callback(server.terminate)
    fetch, address = build_opener(ProxyHandler({})).open, f"http://127.0.0.1:{port}"
    while server.poll() is None:
        with suppress(OSError), fetch(f"{address}/health"):
            break
        time.sleep(0.2)

    def caption(photo):
        square(photo).save(file := io.BytesIO(), "bmp")
        image = {"url": f"data:image/bmp;base64,{base64.b64encode(file.getvalue()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": PROMPT}]
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": TOKENS}
        request = json.dumps(body).encode(), {"Content-Type": "application/json"}
        answer = json.load(fetch(Request(f"{address}/v1/chat/completions", *request)))
        assert answer["usage"]["prompt_tokens"] < 128, "llama.cpp has cut the photo into tiles"
        return answer["choices"][0]["message"]["content"]

    pool = stack.enter_context(ThreadPoolExecutor(16))
    return lambda photos: list(pool.map(caption, photos))


def timed(make, photos, warm_up):
    keep_memory_mapped()
    with ExitStack() as stack:
        caption = make(stack)
        caption([warm_up])
        began = time.perf_counter()
        said = [text.strip() for text in caption(photos)]
        return (time.perf_counter() - began) / len(photos), said, peak_memory()


def profile(precision, photos):
    """The seconds a photo in each part of our own path."""
    keep_memory_mapped()
    model, marks = Captioner.load(precision=precision), []
    model(photos[0])
    marks.append(time.perf_counter())
    parts = [features for _, features in encode_photos(model.encoder, photos, precision=precision)]
    features = Features(*map(torch.cat, zip(*parts, strict=True)))
    for tokens in (1, TOKENS):
        marks.append(time.perf_counter())
        model.caption_features(features, replace(model.search, max_words=tokens))
    encoder, prefix, search = (
        torch.tensor([*marks, time.perf_counter()], dtype=torch.float64).diff() / len(photos)
    ).tolist()
    return {"encoder": encoder, "reading the prefix": prefix, "writing": search - prefix}


def int8_cost(data):
    """The validation CIDEr of the COCO adapter's greedy captions, as it is and with 8-bit products."""
    model, validation, found = Captioner.load("coco"), load_dataset(data).split("val"), {}
    model.search = replace(model.search, beam=1)
    for name, backend in {"as it is": "torch", "int8": "int8"}.items():
        os.environ["CAPTIONLIB_BACKEND"] = backend
        said = {one.id: x.text for one, x in zip(validation, model.caption_dataset(validation), strict=True)}
        found[name] = score(said, validation, "cider")["cider"]
    return found


def alone(work, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def contenders(gguf):
    """The precision, the name, the maker and the share of the photos of each. Ours comes first."""
    for precision, kind in {"bfloat16": "bf16", "float32": "f32"}.items():
        mine, theirs = partial(ours, precision=precision), partial(by_transformers, precision=precision)
        yield precision, "captionlib", mine, 1
        yield precision, "captionlib, OpenVINO encoder", partial(mine, backend="openvino"), 1
        yield precision, "transformers, batches of 32", theirs, 1
        if precision == "bfloat16":
            yield precision, "transformers, eager attention", partial(theirs, attention="eager", batch=8), 1
            yield precision, "transformers, its defaults", partial(theirs, batch=1, defaults=True), 2
        else:
            yield precision, "captionlib, int8 products", partial(mine, backend="int8"), 1
        if gguf:
            files = {"weights": gguf / f"{kind}.gguf", "mmproj": gguf / f"mmproj-{kind}.gguf"}
            yield precision, "llama.cpp", partial(by_llama_cpp, **files), 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("coco", type=Path, help="a dataset of COCO photos, on which int8 is scored")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--photos", type=int, default=32)
    arguments = parser.parse_args()
    subjects = json.loads((arguments.folder / "subjects.json").read_text(encoding="utf-8"))
    *everything, warm_up = (arguments.folder / "photos" / name for name in subjects)
    photos, rows, own = everything[:: len(everything) // arguments.photos][: arguments.photos], [], {}

    def named(said):
        return sum(bool(re.search(subjects[photo.name], said[photo], re.I)) for photo in said)

    for precision, name, make, step in contenders(arguments.gguf):
        seconds, texts, memory = alone(timed, make, photos[::step], warm_up)
        said = dict(zip(photos[::step], texts, strict=True))
        mine = {photo: own.setdefault(precision, said)[photo] for photo in said}
        rows.append({"precision": precision, "name": name, "seconds": seconds, "photos": len(said)})
        rows[-1] |= {
            "named": named(said),
            "named by ours": named(mine),
            "same": len(said.items() & mine.items()),
        }
        rows[-1] |= {"memory": None if name == "llama.cpp" else memory}
        print(rows[-1], file=sys.stderr)
    parts = {precision: alone(profile, precision, photos[:16]) for precision in own}
    versions = {name: version(name) for name in ("transformers", "openvino")}
    if arguments.gguf:
        said = subprocess.run(["llama-server", "--version"], capture_output=True, text=True, check=True)
        versions["llama.cpp"] = re.search(r"version: .*\((\w+)\)", said.stderr)[1]
    hardware = describe_hardware(torch.device("cpu"))
    report = {"hardware": hardware, "versions": versions, "rows": rows, "profile": parts}
    print(json.dumps(report | {"int8": alone(int8_cost, arguments.coco)}, indent=1))


if __name__ == "__main__":
    main()
