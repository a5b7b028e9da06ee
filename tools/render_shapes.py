"""Draws pictures of one to three coloured shapes, and prepares them with their captions.

It writes three corpora: `train`, `valid`, and `shuffled`, which gives each of `valid`'s captions another
picture of the same size. Only a model that reads the pixels can tell the last two apart.
"""

import json
import random
from pathlib import Path

import tyro
from PIL import Image, ImageDraw

from megak3.cli.prepare import prepare

SIDE = 56  # pixels for each shape
COLOURS = ("red", "green", "blue", "yellow", "cyan", "magenta", "orange", "white")
SHAPES = ("circle", "square", "triangle", "cross")


def draw(count: int, chance: random.Random) -> tuple[Image.Image, str]:
    image = Image.new("P", (SIDE * count, SIDE), "black")
    pen, names = ImageDraw.Draw(image), []
    for place in range(count):
        colour, shape, r = chance.choice(COLOURS), chance.choice(SHAPES), chance.randint(16, 24)
        x, y = place * SIDE + chance.randint(r, SIDE - r), chance.randint(r, SIDE - r)
        if shape == "circle":
            pen.ellipse((x - r, y - r, x + r, y + r), colour)
        elif shape == "square":
            pen.rectangle((x - r, y - r, x + r, y + r), colour)
        elif shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
        else:
            pen.line((x - r, y - r, x + r, y + r), colour, 6)
            pen.line((x - r, y + r, x + r, y - r), colour, 6)
        names.append(f"{colour} {shape}")
    return image, ", ".join(names)


def main(out: tyro.conf.Positional[Path], *, train: int = 24_000, valid: int = 600) -> None:
    chance, pairs = random.Random(0), []
    (out / "pictures").mkdir(parents=True, exist_ok=True)
    for index in range(train + valid):
        image, caption = draw(1 + index % 3, chance)
        image.save(out / f"pictures/{index}.png")
        pairs.append((f"pictures/{index}.png", caption))
    held_out = pairs[train : train + valid - valid % 3]
    shuffled = [(held_out[index - 3][0], caption) for index, (_, caption) in enumerate(held_out)]
    for name, chosen in {"train": pairs[:train], "valid": held_out, "shuffled": shuffled}.items():
        lines = [json.dumps({"text": f"<image>{caption}", "images": [path]}) for path, caption in chosen]
        (out / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
        prepare([out / f"{name}.jsonl"], tokenizer="bytes", out=out / name)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
