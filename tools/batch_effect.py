"""How far a caption depends on its batch and on the precision, for the elective on speed.

    python tools/batch_effect.py data/flickr8k > data/results/bench/batches.json

The bundled model captions the first validation photos in each precision: all in one call, and each alone.
"""

import argparse
import json

from captionlib import Captioner, load_dataset, score
from captionlib.features.devices import best_device, describe_hardware

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("dataset")
parser.add_argument("--photos", type=int, default=300)
arguments = parser.parse_args()
data = load_dataset(arguments.dataset).split("val")[: arguments.photos]

found = {}
for precision in ("float32", "bfloat16"):
    model = Captioner.load("bundled", precision=precision)
    found[f"{precision}, together"] = model(data.paths, allow_loops=True)
    found[f"{precision}, alone"] = [model(path, allow_loops=True) for path in data.paths]


def compare(first, second):
    pairs = list(zip(found[first], found[second], strict=True))
    return {
        "first": first,
        "second": second,
        "changed": sum(a.words != b.words for a, b in pairs),
        "largest_logprob_gap": max(abs(a.logprob - b.logprob) for a, b in pairs if a.words == b.words),
    }


def cider(captions):
    texts = {example.id: caption.text for example, caption in zip(data, captions, strict=True)}
    return score(texts, data, metrics=["cider"])["cider"]


report = {
    "hardware": describe_hardware(best_device()),
    "photos": len(data),
    "cider": {name: cider(captions) for name, captions in found.items()},
    "pairs": [
        compare("float32, together", "float32, alone"),
        compare("bfloat16, together", "bfloat16, alone"),
        compare("float32, together", "bfloat16, together"),
    ],
}
print(json.dumps(report, indent=1))
