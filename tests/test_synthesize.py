"""Synthetic documents, judged by a reader that knows only their text."""

import json
import random
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from megak3.cli import main
from megak3.cli.prepare import prepare
from megak3.cli.synthesize import synthesize
from megak3.data import Corpus, DataConfig, load_tokenizer, open_train
from megak3.data.evidence import is_synthetic
from megak3.errors import ConfigError, DataError
from megak3.layers import IGNORE
from megak3.synthesis.names import is_held_out
from tests.test_places import feed_of

LABEL = r"\[[A-Z]{4}\]"
TEXT_KINDS = ("keys", "chains", "order", "quotes", "tasks")


def story(number, words):
    """Each word tells its story and its place in it. Some letters take several bytes."""
    return " ".join(f"s{number}w{place}{'é語'[: place % 3]}" for place in range(words))


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), random.Random(0)
    jsonl(folder / "texts.jsonl", [{"text": story(n, rng.randint(1, 300))} for n in range(60)])
    tasks = [
        {"context": f"Box {n} holds {n * n}.", "question": "How many?", "answer": n * n} for n in range(30)
    ]
    jsonl(folder / "tasks.jsonl", tasks)
    for n in range(12):
        Image.new("RGB", (56, 28 * (1 + n % 3)), (n, n, n)).save(folder / f"{n}.png")
    captions = [
        {"text": f"<image>shade {n % 12}; {story(n, 9)}", "images": [f"{n % 12}.png"]} for n in range(90)
    ]
    jsonl(folder / "pictures.jsonl", [*captions, {"text": "shade 3;", "images": [["3.png"] * 2]}])
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=["</s>"], initial_alphabet=alphabet)
    bpe.train_from_iterator([story(1, 20), "is in [BCDF] Answer: 1 4 9" * 9], trainer)
    bpe.save(str(folder / "bpe.json"))
    return folder


def make(inputs, out, *, files=("texts.jsonl",), **options):
    options = {"tokenizer": "bytes", "length": 2000, "count": 4} | options
    if "tasks" in options.get("kinds", ()):
        options.setdefault("tasks", (inputs / "tasks.jsonl",))
    synthesize([inputs / name for name in files], out=out, **options)
    corpus = Corpus(out)
    tokenizer, bounds = load_tokenizer(corpus.tokenizer_dir), [0, *corpus.document_ends(0, len(corpus))]
    records = [json.loads(line) for line in out.with_suffix(".evidence.jsonl").read_text().splitlines()]
    assert [(x["start"], x["start"] + x["tokens"]) for x in records] == list(pairwise(bounds))
    return tokenizer, [
        (corpus.tokens[a:b].tolist(), x) for (a, b), x in zip(pairwise(bounds), records, strict=True)
    ]


def solve(kind, prompt, text):
    """The one answer that `text` supports, or None."""
    sections = dict(re.findall(rf"\n\n({LABEL})\n(.*?)(?=\n\n{LABEL}\n|\Z)", text, re.DOTALL))
    if kind in ("keys", "chains"):
        links, name, hops = dict(re.findall(r"\n([A-Z]{4})=(\w{4})(?=\n)", text)), prompt[:-1], 0
        while name in links:
            name, hops = links[name], hops + 1
        return name if name.isdigit() and hops == (1 if kind == "keys" else 3) else None
    if kind == "quotes":
        found = [label for label, body in sections.items() if prompt.split('"')[1] in body]
        return found[0] if len(found) == 1 else None
    label = re.search(LABEL, prompt)[0]
    if kind == "tasks":
        return re.search(r"holds (\d+)", sections[label])[1] if label in sections else None
    path = [label]
    while len(path) < 4 and path[-1] in sections:
        so_far = "".join(sections[x] for x in path)
        whole = story(int(re.search(r"s(\d+)w\d", so_far)[1]), 300)
        following = [x for x, body in sections.items() if so_far + body in whole]
        path.append(following[0] if len(following) == 1 else None)
    return " ".join(path[1:]) if len(path) == 4 and all(path) else None


@pytest.mark.parametrize("seed", range(6))
def test_the_recorded_evidence_gives_each_answer_and_the_end_does_not(inputs, tmp_path, seed):
    rng = random.Random(seed)
    length, spec = rng.randint(1200, 6000), str(inputs / "bpe.json") if seed % 2 else "bytes"
    options = {"length": length, "questions": rng.randint(1, 4), "seed": seed, "tokenizer": spec}
    tokenizer, documents = make(inputs, tmp_path / "o", kinds=TEXT_KINDS, count=10, **options)
    assert Counter(record["kind"] for _, record in documents) == Counter(TEXT_KINDS * 2)
    for ids, record in documents:
        assert length - 24 <= len(ids) <= length
        assert ids.index(tokenizer.eos_id) == len(ids) - 1
        assert len(record["questions"]) == options["questions"]
        body, tail = re.split(r"\nValues\n|\n\nQuestions\n", tokenizer.decode(ids[:-1]))
        assert tail == "".join(f"{x['prompt']}{x['answer']}\n" for x in record["questions"])
        assert "\ufffd" not in body
        assert max(Counter(re.findall(r"(?<= )s\d+w\d+é?語?(?= )", body)).values()) == 1
        assert not any(map(is_held_out, re.findall(r"\b[A-Z]{4}\b", body)))
        for question in record["questions"]:
            kind, prompt, answer = record["kind"], question["prompt"], question["answer"]
            spans = [tokenizer.decode(ids[a:b]) for a, b in question["evidence"]]
            assert tokenizer.decode(ids[slice(*question["answer_at"])]).strip() == answer
            assert solve(kind, prompt, body) == solve(kind, prompt, "".join(spans)) == answer
            assert all(solve(kind, prompt, body.replace(span, "")) is None for span in spans)
            assert max(b for _, b in question["evidence"]) <= question["answer_at"][0] - length // 10


def test_evidence_is_spread_and_unrelated_to_the_order_of_the_questions(inputs, tmp_path):
    _, documents = make(inputs, tmp_path / "o", kinds=("keys",), count=150, questions=4)
    starts = np.array([[x["evidence"][0][0] for x in record["questions"]] for _, record in documents])
    assert np.histogram(starts, bins=4, range=(0, 1750))[0] == pytest.approx([150] * 4, abs=35)
    assert np.bincount(starts.argmax(1)) == pytest.approx([37.5] * 4, abs=16)


def test_documents_at_an_even_stride_are_of_every_kind(inputs, tmp_path):
    _, documents = make(inputs, tmp_path / "o", kinds=("keys", "chains"), length=300, count=40)
    assert {record["kind"] for _, record in documents[::2]} == {"keys", "chains"}


def test_a_quotation_from_a_text_that_has_copies_still_has_one_answer(tmp_path):
    jsonl(tmp_path / "texts.jsonl", [{"text": story(n % 12, 25)} for n in range(120)])
    tokenizer, documents = make(tmp_path, tmp_path / "o", kinds=("quotes",), length=5000, questions=6)
    for ids, record in documents:
        body = tokenizer.decode(ids).split("\n\nQuestions\n")[0]
        assert [solve("quotes", x["prompt"], body) for x in record["questions"]] == [
            x["answer"] for x in record["questions"]
        ]


@pytest.mark.parametrize("kind", ["images", "keys", "order"])
def test_images_count_towards_the_length_and_keep_their_places(inputs, tmp_path, kind):
    options = {"files": ("pictures.jsonl",), "length": 1500, "questions": 3}
    if kind == "order":
        options |= {"files": ("pictures.jsonl", "texts.jsonl"), "count": 16}
    tokenizer, documents = make(inputs, tmp_path / "o", kinds=(kind,), **options)
    corpus, pad = Corpus(tmp_path / "o"), tokenizer.special("<|media_pad|>")
    for ids, record in documents:
        assert 1500 - 40 <= len(ids) <= 1500
        place, text = (record["start"], record["start"] + len(ids)), tokenizer.decode(ids)
        spans = list(dict.fromkeys(corpus.images.spans(*place)))  # a clip has one for each frame
        assert [n for span in spans for n in span] == [n for n, token in enumerate(ids) if token == pad]
        assert text.count("<|media_begin|>") == text.count("<|media_end|>") == len(spans)
        shades = [int(image.patches.flatten()[0]) for image in corpus.images.images(*place)]
        for span, shade in zip(spans, shades, strict=True):
            if caption := re.match(r"shade (\d+);", tokenizer.decode(ids[span.stop + 1 :][:12])):
                assert int(caption[1]) == shade
        if kind == "images":
            for question, shade in zip(record["questions"], shades[-3:], strict=True):
                earlier = zip(spans[:-3], shades, strict=False)
                (same,) = [span for span, x in earlier if x == shade]
                assert re.findall(LABEL, tokenizer.decode(ids[: same.start]))[-1] == question["answer"]


def test_only_the_seed_and_the_text_decide_the_documents(inputs, tmp_path):
    saved = b"\xef\xbb\xbf" + (inputs / "texts.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "texts.jsonl").write_bytes(saved)
    first = make(inputs, tmp_path / "o")[1]
    assert make(tmp_path, tmp_path / "o", count=6)[1][:4] == first
    assert all(a != b for a, b in zip(make(inputs, tmp_path / "o", seed=1)[1], first, strict=True))


def test_with_answers_only_a_row_is_one_document_whose_targets_are_its_answers(inputs, tmp_path):
    options = {"kinds": TEXT_KINDS, "count": 5, "tokenizer": str(inputs / "bpe.json"), "answers_only": True}
    tokenizer, documents = make(inputs, tmp_path / "o", **options)
    rows = open_train(DataConfig(train=(str(tmp_path / "o"),), seq_len=2000), seed=0, vocab_size=330)
    expected = {tuple(ids): [x["answer"] for x in record["questions"]] for ids, record in documents}
    for row in map(rows.row, range(5)):
        (size,) = row.packing.real_lengths
        learned = tokenizer.decode(row.targets[row.targets != IGNORE].tolist())
        assert [x.strip() for x in learned.splitlines()] == expected.pop(tuple(row.tokens[:size].tolist()))


def test_texts_that_seldom_suit_a_kind_do_not_end_the_job(tmp_path):
    jsonl(tmp_path / "texts.jsonl", [{"text": story(n, 3 if n % 30 else 20)} for n in range(300)])
    _, documents = make(tmp_path, tmp_path / "o", kinds=("order",), length=600, questions=1, count=20)
    assert [len(record["questions"]) for _, record in documents] == [1] * 20


def test_a_million_tokens(tmp_path):
    jsonl(tmp_path / "texts.jsonl", [{"text": story(n, 5000)} for n in range(30)])
    tokenizer, [(ids, record)] = make(tmp_path, tmp_path / "o", kinds=("chains",), length=1 << 20, count=1)
    assert (1 << 20) - 3 <= len(ids) <= 1 << 20
    body = tokenizer.decode(ids).split("\nValues\n")[0]
    assert all(solve("chains", x["prompt"], body) == x["answer"] for x in record["questions"])
    assert min(a for x in record["questions"] for a, _ in x["evidence"]) < 200_000


def test_the_command_says_what_did_not_fit(inputs, tmp_path, capsys):
    long, good = {"context": "x" * 900, "question": "q", "answer": "a"}, {"context": "c", "question": "q"}
    tasks = jsonl(tmp_path / "tasks.jsonl", [long, good, good | {"answer": "a"}])
    flags = f"--tokenizer bytes --length 1000 --count 5 --out {tmp_path}/o --tasks {tasks} --skip-bad"
    main(["synthesize", str(inputs / "texts.jsonl"), *flags.split()])
    said = capsys.readouterr()
    assert "tasks.jsonl, line 2" in said.err
    for line in ("Skipped 1 bad", "Left out 1 sub-task", "tasks: 1 document(s) with 1 question(s), since 8"):
        assert line in said.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 63}, "--length 63 must be from 64"),
        ({"count": 0}, "--count 0"),
        ({"length": 200_000}, "too few.* give more FILES"),
        ({"length": 64, "kinds": ("keys", "chains")}, "kind `chains`.* Raise --length 64"),
        ({"kinds": ("images",)}, "needs two images"),
        ({"kinds": ("tasks",), "tasks": ()}, "go together"),
        ({"files": ("pictures.jsonl",), "length": 70}, "pictures.jsonl has an image of more than 17 tokens"),
        ({"files": ("tasks.jsonl",)}, "tasks.jsonl, line 1: there is no field 'text'"),
    ],
)
def test_a_refusal_leaves_the_earlier_output(inputs, tmp_path, options, message):
    make(inputs, tmp_path / "o", count=1)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises((ConfigError, DataError), match=message):
        make(inputs, tmp_path / "o", **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_neither_an_input_nor_another_corpus_is_replaced(inputs, tmp_path):
    (tmp_path / "web.bin").write_text("tokens")
    with pytest.raises(ConfigError, match=r"web\.bin would be replaced"):
        make(inputs, tmp_path / "web")
    (tmp_path / "link.jsonl").symlink_to(jsonl(tmp_path / "o.evidence.jsonl", [{"text": "mine"}]))
    with pytest.raises(ConfigError, match="would overwrite the input"):
        make(tmp_path, tmp_path / "o", files=("link.jsonl",))


def test_a_new_output_drops_the_old_images(inputs, tmp_path):
    make(inputs, tmp_path / "o", files=("pictures.jsonl",), kinds=("images",), count=1)
    make(inputs, tmp_path / "o", count=1)
    assert Corpus(tmp_path / "o").images is None


def test_by_default_other_texts_or_another_length_give_other_keys(inputs, tmp_path):
    def prompts(texts, **options):
        jsonl(tmp_path / "texts.jsonl", [{"text": story(n, 200)} for n in texts])
        _, documents = make(tmp_path, tmp_path / "o", kinds=("keys",), **options)
        return {x["prompt"] for _, record in documents for x in record["questions"]}

    trained = prompts(range(10, 20))
    assert prompts(range(10, 20)) == trained
    assert not trained & (prompts(range(20, 30)) | prompts(range(10, 20), length=4000))


def test_a_corpus_that_prepare_wrote_over_an_output_is_not_replaced(inputs, tmp_path):
    make(inputs, tmp_path / "o", count=1)
    (tmp_path / "o.idx").unlink()  # as a kill leaves it
    make(inputs, tmp_path / "o", count=1)
    prepare([inputs / "texts.jsonl"], tokenizer="bytes", out=tmp_path / "o")
    assert not is_synthetic(Corpus(tmp_path / "o"))
    with pytest.raises(ConfigError, match="`synthesize` did not write it"):
        make(inputs, tmp_path / "o", count=1)


def test_an_output_inside_the_input_folder_is_not_read_as_text(inputs, tmp_path):
    (tmp_path / "texts.txt").write_text(story(0, 2000))
    first = make(tmp_path, tmp_path / "o", files=(".",))[1]
    assert [make(tmp_path, tmp_path / name, files=(".",))[1] for name in "op"] == [first] * 2


def test_the_mask_ends_with_an_answer_that_shares_a_token_with_its_lines_end(inputs, tmp_path):
    vocabulary = {x: n for n, x in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "]Ċ"])}
    bpe = Tokenizer(models.BPE(vocabulary, [("]", "Ċ")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(["</s>"])
    bpe.save(spec := str(tmp_path / "bpe.json"))
    options = {"kinds": ("quotes",), "count": 1, "tokenizer": spec, "answers_only": True}
    tokenizer, [(ids, record)] = make(inputs, tmp_path / "o", **options)
    learned = tokenizer.decode(np.array(ids)[Corpus(tmp_path / "o").mask > 0].tolist())
    assert learned == "".join(f"{x['answer']}\n" for x in record["questions"])


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        ({"seq_len": 2000}, 1),
        ({"seq_len": 1999, "whole_documents": True}, 1),
        ({"seq_len": 2000, "whole_documents": True}, 0),
    ],
)
@pytest.mark.parametrize("role", ["train", "valid"])
def test_a_run_says_once_that_its_rows_cut_the_documents(inputs, tmp_path, caplog, role, options, warnings):
    make(inputs, tmp_path / "o")
    make(inputs, tmp_path / "masked", length=1500, answers_only=True)
    prepare([inputs / "texts.jsonl"], tokenizer="bytes", out=tmp_path / "text")
    train, valid = [str(tmp_path / "text"), str(tmp_path / "masked")], str(tmp_path / "o")
    data = DataConfig((*train, *[valid] * (role == "train")), valid if role == "valid" else None, **options)
    feed_of(data).close()
    said = [x for x in caplog.messages if "parts questions from their evidence" in x]
    assert [f"documents of {valid}, which" in x for x in said] == [True] * warnings
