"""Made-up documents and pictures for the tests of `curate`."""

import json
import random

import numpy as np
from PIL import Image


def prose(seed, words=200):
    rng = random.Random(seed)
    made = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(3, 8))) for _ in range(words)]
    return " ".join(word + "." * (n % 12 == 11) for n, word in enumerate(made)).rstrip(".") + "."


def chinese(seed, characters=300):
    rng = random.Random(seed)
    made = [chr(rng.randrange(0x4E00, 0x5600)) for _ in range(characters)]
    return "".join(x + "。" * (n % 20 == 19) + "\n" * (n % 100 == 99) for n, x in enumerate(made)).strip()


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((128, 128), Image.Resampling.BICUBIC)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": x} if isinstance(x, str) else x) + "\n" for x in records))
    return path
