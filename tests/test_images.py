"""Pictures, from the files that people have to the rows that the model trains on."""

import io
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import megak3
from megak3.cli.evaluate import evaluate
from megak3.cli.prepare import prepare
from megak3.data import Corpus, DataConfig, load_tokenizer, open_train, open_valid
from megak3.data.pictures import as_png, patches, picture_of, read_pictures, shrunk_size
from megak3.errors import DataError
from megak3.hf import export_hf, open_weights
from megak3.layers import IGNORE, VisionConfig
from megak3.model.config import BYTE_PLACEHOLDER
from tests import micro_recipe

TOWER = VisionConfig(1, 8, 8, 1, 8, position_grid=(2, 2), placeholder_id=BYTE_PLACEHOLDER)
MODEL = {"vocab_size": 288, "vision": TOWER}


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def seen(path, **options):
    """The padded picture that the tower gets, as [height, width, 3]."""
    (picture,) = read_pictures(path, **options)
    cut = patches(picture.frames, picture.size)[0]
    return np.concatenate([np.concatenate(list(row), axis=2) for row in cut], axis=1).transpose(1, 2, 0)


def write(folder, records, **options):
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    prepare([folder / "data.jsonl"], tokenizer="bytes", out=folder / "out", **options)
    return str(folder / "out")


@pytest.fixture
def album(tmp_path):
    """Image n is filled with the value n."""
    for n in range(1, 10):
        Image.new("RGB", (56, 28) if n < 7 else (84, 56), (n, n, n)).save(tmp_path / f"{n}.png")
    return tmp_path


@pytest.mark.parametrize(
    ("size", "shrunk"),
    [
        ((640, 480), (640, 480)),
        ((14336, 100), (7168, 50)),
        ((7168, 7168), (3584, 3584)),
        ((1, 30000), (1, 7168)),
    ],
)
def test_the_released_resize_rule(size, shrunk):
    assert shrunk_size(size) == shrunk


def test_pictures_are_shrunk_bicubically_and_padded_with_black(tmp_path):
    original = Image.fromarray(noise(60, 112))
    original.save(tmp_path / "a.png")
    expected = np.zeros((56, 56, 3), np.uint8)
    expected[:30] = original.resize((56, 30), Image.Resampling.BICUBIC)
    assert np.array_equal(seen(tmp_path / "a.png", max_patches=8), expected)


def test_a_jpeg_is_turned_upright(tmp_path):
    exif, pixels = Image.Exif(), Image.fromarray(noise(28, 56))
    exif[0x0112] = 6
    pixels.save(tmp_path / "turned.jpg", exif=exif)
    pixels.save(tmp_path / "plain.jpg")
    assert np.array_equal(seen(tmp_path / "turned.jpg"), np.rot90(seen(tmp_path / "plain.jpg"), -1))
    assert read_pictures(tmp_path / "turned.jpg")[0].original == (28, 56)


@pytest.mark.parametrize(
    "name", ["L.png", "P.png", "P.gif", "RGBA.png", "LA.png", "CMYK.tiff", "RGB.bmp", "16.png"]
)
def test_every_colour_mode_gives_the_same_pixels(tmp_path, name):
    grey, mode = noise(28, 28)[..., 0], name.split(".")[0]
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257) if mode == "16" else Image.fromarray(grey).convert(mode)
    )
    image.save(tmp_path / name)
    assert np.array_equal(seen(tmp_path / name), np.stack([grey] * 3, axis=2))


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 257), (np.float32, 1)])
def test_a_deep_tiff_whose_zero_is_white_is_no_negative(tmp_path, dtype, scale):
    grey = noise(28, 28)[..., 0]
    stored = Image.fromarray((255 - np.rot90(grey)).astype(dtype) * scale)
    stored.save(tmp_path / "scan.tiff", tiffinfo={262: 0, 0x0112: 6})
    assert np.array_equal(seen(tmp_path / "scan.tiff"), np.stack([grey] * 3, axis=2))


def test_transparency_is_blended_over_a_chessboard(tmp_path):
    Image.new("RGBA", (28, 28), (0, 0, 0, 51)).save(tmp_path / "faint.png")
    Image.new("P", (28, 28)).save(tmp_path / "clear.png", transparency=0)
    for name, (light, dark) in {"faint.png": (204, 144), "clear.png": (255, 180)}.items():
        pixels = seen(tmp_path / name)[..., 0]
        assert [pixels[0, 0], pixels[7, 7], pixels[7, 8], pixels[8, 7], pixels[8, 8]] == [
            light,
            light,
            dark,
            dark,
            light,
        ]


def test_images_and_clips_stand_where_their_marks_do(album):
    clip = [f"{n}.png" for n in range(2, 7)]
    prefix = write(
        album,
        [
            {"text": "a<image>b<image>", "images": ["1.png", clip]},
            {"text": "plain <image>", "images": []},
            {"text": "", "images": "7.png"},
        ],
    )

    def media(text, tokens):
        return f"<|media_begin|>{text}<|media_content|>{'<|media_pad|>' * tokens}<|media_end|>"

    assert load_tokenizer("bytes").decode(Corpus(prefix).tokens) == (
        f"a{media('image 56x28', 2)}b{media('video 56x28', 2)}{media('image 56x28', 2)}[EOS]"
        f"plain <image>[EOS]{media('image 84x56', 6)}[EOS]"
    )
    row = open_valid(DataConfig(valid=prefix, seq_len=200), **MODEL).row(0)
    assert [image.patches[0, 0, :, 0].tolist() for image in row.images] == [[1], [2, 3, 4, 5], [6], [7]]


@pytest.mark.parametrize("seq_len", [1, 5, 23, 400])
def test_rows_cut_anywhere_show_each_placeholder_its_own_cell(album, seq_len):
    records = [{"text": f"<image>{n}", "images": [f"{n}.png"]} for n in range(1, 10)]
    prefix = write(album, records, valid_fraction=0.34)
    held = {
        int(x[-1])
        for x in load_tokenizer("bytes").decode(Corpus(f"{prefix}.valid").tokens).split("[EOS]")[:-1]
    }
    assert len(held) == 3
    for name, values in {prefix: set(range(1, 10)) - held, f"{prefix}.valid": held}.items():
        source = open_train(DataConfig(train=name, seq_len=seq_len), seed=0, **MODEL)
        cells = set()
        for row in map(source.row, range(-(-len(Corpus(name)) // seq_len))):
            covered = [x.start + n for x in row.images for n in range(len(x.shown.cells))]
            assert covered == (row.tokens == BYTE_PLACEHOLDER).nonzero()[:, 0].tolist()
            assert BYTE_PLACEHOLDER not in row.targets
            assert (row.targets[:-1] != IGNORE).equal(
                (row.tokens[1:] != BYTE_PLACEHOLDER) & (row.tokens[:-1] != 257)
            )
            cells |= {(int(x.patches.max()), cell) for x in row.images for cell in x.shown.cells}
        assert cells == {(n, cell) for n in values for cell in range(2 if n < 7 else 6)}


def test_workers_and_parquet_write_the_same_files(album):
    records = [{"text": "x", "images": [f"{n}.png"]} for n in range(1, 10)]
    prefix = write(album, records)
    pq.write_table(pa.Table.from_pylist(records), album / "data.parquet")
    prepare([album / "data.parquet"], tokenizer="bytes", out=album / "other", workers=2)
    for suffix in (".bin", ".idx", ".images"):
        assert Path(prefix + suffix).read_bytes() == (album / f"other{suffix}").read_bytes()
    write(album, records, image_field=None)
    assert Corpus(prefix).images is None


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ({"images": ["gone.png"]}, "gone.png does not exist"),
        ({"images": ["."]}, "is not a regular file"),
        ({"images": ["cut.png"]}, "cut.png is damaged"),
        ({"images": ["data.jsonl"]}, "data.jsonl is damaged, or is none of JPEG"),
        ({"images": ["huge.png"]}, "huge.png has more than 100,000,000 pixels"),
        ({"images": [["1.png", "7.png"]]}, "7.png is 84x56"),
        ({"images": [{"url": 1}]}, "must be a path"),
        ({"images": [[]]}, "must be a path"),
        ({"images": ["1.png"], "text": "<image><image>"}, "2 <image> mark"),
    ],
)
def test_a_bad_picture_is_named_with_its_record(album, record, complaint):
    Image.fromarray(noise(50, 50)).save(album / "cut.png")
    os.truncate(album / "cut.png", 3000)
    if record["images"] == ["huge.png"]:
        Image.new("1", (10001, 10000)).save(album / "huge.png")
    records = [{"text": "fine", "images": ["1.png"]}, {"text": "x"} | record]
    with pytest.raises(DataError, match=f"data.jsonl, line 2: .*{complaint}"):
        write(album, records)
    assert not list(album.glob("*out*"))
    assert Corpus(write(album, records, skip_bad=True)).documents == 1


def test_a_corpus_that_does_not_suit_the_model_or_is_damaged_is_refused(album):
    config = DataConfig(valid=write(album, [{"text": "x", "images": ["1.png"]}]))
    for vision, complaint in {
        None: "no vision tower",
        replace(TOWER, placeholder_id=3): "placeholder_id=266",
    }.items():
        with pytest.raises(DataError, match=complaint):
            open_valid(config, vocab_size=288, vision=vision)
    path = album / "out.images"
    good = path.read_bytes()
    for data, complaint in {good[:-1]: "truncated", good[:60] + b"?" + good[61:]: "checksum"}.items():
        path.write_bytes(data)
        with pytest.raises(DataError, match=complaint):
            open_valid(config, **MODEL).row(0)
    path.unlink()
    with pytest.raises(DataError, match=r"out\.images is missing"):
        open_valid(config, **MODEL)


def test_a_text_model_gains_a_tower_trains_and_exports(tmp_path, capsys):
    pixels = noise(28, 56)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    prefix, text = write(tmp_path, [{"text": "noise", "images": ["a.png"]}]), micro_recipe.recipe()
    megak3.train(replace(text, steps=1), tmp_path / "text")
    model, data = replace(text.model, vision=TOWER), replace(text.data, train=prefix, valid=prefix)
    megak3.train(
        replace(text, model=model, data=data, steps=2, init_from=tmp_path / "text"), tmp_path / "run"
    )
    export_hf(tmp_path / "run", tmp_path / "hf", dtype=torch.float64)
    assert (open_weights(tmp_path / "hf").config, open_weights(tmp_path / "hf").origin.prefix) == (
        replace(model, eos_token_id=257),
        "language_model.",
    )

    evaluate(tmp_path / "run", data=prefix, seq_len=32, dtype="float64", device="cpu")
    ids = torch.tensor(Corpus(prefix).tokens.astype(np.int64))
    values = (torch.tensor(pixels).double() / 255 - 0.5) / 0.5
    pixel_values = values.unfold(0, 14, 14).unfold(1, 14, 14).flatten(0, 1)
    logits = megak3.load_model(tmp_path / "hf", dtype="float64")(
        ids[None], pixel_values, torch.tensor([[1, 2, 4]])
    )
    loss = F.cross_entropy(logits[0, :-1], ids[1:], ignore_index=BYTE_PLACEHOLDER)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["loss"] == pytest.approx(
        loss.item(), rel=1e-9
    )


@pytest.mark.parametrize(
    "values", [np.uint16([0, 32896, 65535]), np.int32([-1000, 0, 1000]), np.float32([0, 0.5, 1])]
)
def test_deep_and_turned_pictures_are_the_same_from_a_file_and_from_a_tool(values):
    exif = Image.Exif()
    exif[0x0112] = 6
    image, file = Image.fromarray(values[None]), io.BytesIO()
    image.save(file, *(["PNG"] if values.dtype == np.uint16 else ["TIFF"]), exif=exif)
    for data in file.getvalue(), as_png(Image.open(file)):
        picture = picture_of(data, Path())
        column = patches(picture.frames, picture.size)[0, 0, 0, 0, :3, 0]
        assert picture.size == (1, 3) and np.abs(column - np.array([0, 127.5, 255])).max() <= 0.5
