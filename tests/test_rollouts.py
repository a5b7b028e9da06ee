"""The episodes that a run keeps: as files, as a summary, as a page and as chats."""

import json
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from PIL import Image

from megak3 import EvalConfig, train
from megak3.cli import main
from megak3.cli import rollouts as command
from megak3.data import Corpus
from megak3.posttrain import Call, Harness, Prompt, Task, Turn
from megak3.posttrain.journal import files_in
from tests.runs import metrics
from tests.test_episodes import ASK, BYTES, MICRO, scripted, written  # noqa: F401
from tests.test_vision import TOWER

HOSTILE = "</div></title>\"'><script>document.write('R'+'AN')</script><img src=x.png onerror=a()>{{ 1 }}&lt;"
SHOT = [{"role": "user", "content": "Say."}, {"role": "assistant", "content": "Given"}]


def look(text: str):
    """Shows a picture."""
    if text == "break":
        raise OSError(HOSTILE)
    return [text, Image.new("RGB", (28, 28), "teal")]


@pytest.fixture
def run(scripted, tmp_path):  # noqa: F811
    """One step of four episodes: with a tool, without, failed and cut off. Then one of a held-out prompt."""
    first = [Turn(HOSTILE, "", [Call("look", {"text": HOSTILE})]), "No", Call("look", {"text": "break"})]

    def script(text, n):
        turn = "Yes\x1b\u202e" if 'role="tool"' in text else [*first, "x" * 3000, "Held"][min(n, 4)]
        return written(turn, thinking=True)

    prompt = Prompt([*SHOT, {"role": "user", "content": HOSTILE}], domain=HOSTILE, effort="low")
    task = Task([prompt], lambda _, x: len(x.content), [prompt], samples=4, harness=Harness([look]))
    recipe = scripted(
        script,
        task,
        seq_len=2400,
        model=replace(MICRO.model, vision=replace(TOWER, patch_size=14), num_layers=1),
    )
    train(replace(recipe, eval=EvalConfig(every=1, batches=1)), tmp_path / "run")
    return tmp_path / "run"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def learned(*arguments):
    main(["prepare", *map(str, arguments), "--chat", "--tokenizer", "bytes"])
    corpus = Corpus(arguments[-1])
    return corpus.documents, BYTES.decode(corpus.tokens[corpus.mask > 0].tolist())


def test_the_page_shows_all_and_text_stays_text(run, tmp_path, capsys):
    capsys.readouterr()
    main(["rollouts", str(run), "--out", str(out := tmp_path / "x.html")])
    row = capsys.readouterr().out.splitlines()[1].split()
    assert row[:6] == ["train", "1", "4", f"{metrics(run)[0]['reward']:.3f}", "25.0%", "25.0%"]
    page = Page(out)
    assert not {"script", "a", "iframe", "form"} & set(page.tags) and page.tags.count("img") == 1
    assert all(x.startswith("data:") for name, x in page.attributes if name in ("src", "href"))
    assert not any(name.startswith("on") for name, _ in page.attributes)
    assert page.texts.count(HOSTILE) == 8  # twice each the domain, the gist and the prompt; reasoning; result
    wanted = ["reward 5.000", "advantage +3.000", "cut off: length", "1 failed", "Yes\\x1b\\u202e", "Held"]
    assert set(wanted) <= set(page.texts) and any("look raised OSError" in x for x in page.texts)
    assert f" {json.dumps({'text': HOSTILE})}" in page.texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_nothing_runs(run, tmp_path):
    main(["rollouts", str(run), "--out", str(out := tmp_path / "x.html")])
    out.write_text(out.read_text().replace("Content-Security-Policy", ""))  # the escapes alone must do
    flags = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    browser = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", out.as_uri()]
    tree = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "&lt;script&gt;" in tree and "<script" not in tree and ">RAN" not in tree


def test_only_finished_training_chats_are_learned(run, tmp_path, capsys, caplog):
    plain = json.loads((run / "rollouts" / "train-00000001-0000.jsonl").read_text().splitlines()[1])
    plain["rollout"] |= {"chat": False, "step": 2}
    (run / "rollouts" / "train-00000002-0000.jsonl").write_text(json.dumps(plain))
    capsys.readouterr(), caplog.clear()
    count, text = raw = learned(run / "rollouts", "--out", tmp_path / "raw")
    assert count == 2 and "Yes" in text and "No" in text and "Given" not in text
    said = capsys.readouterr()
    notes = (said.err + caplog.text).splitlines()
    assert "0 bad and 4 empty" in said.out and len(notes) == 3 and all("counts as empty" in x for x in notes)

    main(["rollouts", str(run), "--out", str(chats := tmp_path / "x.jsonl")])
    assert "2 chat(s). Left out: 2 failed or cut off (see --ending), 1 held out" in capsys.readouterr().out
    caplog.clear()
    assert learned(chats, "--out", tmp_path / "chosen") == raw and not capsys.readouterr().err + caplog.text
    for flags, last in [
        (["--min-reward", "3"], ["Yes\x1b\u202e"]),
        (["--max-reward", "2", "--domain", HOSTILE, "other"], ["No"]),
        (["--kind", "valid", "--steps", "0", "1"], ["Held"]),
        (["--ending", "error"], [""]),
    ]:
        main(["rollouts", str(run / "rollouts"), "--out", str(chats), *flags])
        assert [json.loads(x)["messages"][-1]["content"] for x in chats.read_text().splitlines()] == last


def fabricate(folder, steps, **changes):
    facts = {"version": 1, "kind": "train", "index": 0, "domain": "", "ending": "stop", "error": ""}
    facts |= {"advantage": 0, "chat": True, "length": 1, "turns": 1, "calls": 0, "tool_errors": 0} | changes
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/x.png"}}
    folder.mkdir(exist_ok=True)
    for step in range(1, steps + 1):
        messages = [{"role": "user", "content": [image]}, {"role": "assistant", "content": f"<{step}>\ud800"}]
        record = {"messages": messages, "rollout": facts | {"step": step, "group": step, "reward": step}}
        (folder / f"train-{step:08d}-0000.jsonl").write_text(json.dumps(record) + "\n")
    return str(folder)


def test_a_long_run_is_summed_up_whole_and_shown_in_part(tmp_path, monkeypatch):
    arguments = ["rollouts", fabricate(tmp_path / "run", 500), "--out", str(out := tmp_path / "x.html")]
    main([*arguments, "--groups", "3"])
    page = Page(out)
    assert {x for x in page.texts if x.startswith("<")} == {f"<{n}>\\ud800" for n in (1, 250, 500)}
    assert (
        page.tags.count("tr") == 51 and {"491-500", "495.500"} <= set(page.texts) and "img" not in page.tags
    )
    monkeypatch.setattr(command, "ROOM", 5000)
    main(arguments)
    assert 8 <= Page(out).attributes.count(("class", "group")) <= 5000 // 380


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--steps", "2", "1"], "the first and then the last"),
        ({}, ["--steps", "7"], "the run has steps 1 to 2"),
        ({}, ["--out", "x.txt"], "must end in .html"),
        ({}, ["--out", "run/x.jsonl"], "among the run's own"),
        ({}, ["--out", "no/x.html"], "a folder that exists"),
        ({"chat": False}, ["--out", "x.jsonl"], "2 of plain text"),
        ({"version": 2}, [], "upgrade megak3"),
        ({"length": "1"}, ["--out", "x.html"], "line 1, is no episode"),
    ],
)
def test_bad_input_is_named_and_nothing_written(changes, flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["rollouts", fabricate(tmp_path / "run", 2, **changes), *flags])
    assert message in capsys.readouterr().err and len(list(tmp_path.rglob("*"))) == 3


@pytest.mark.parametrize(
    ("every", "kept", "left"),
    [(0, None, ""), (2, None, "t2 v3 t4 t6 v6"), (2, 2, "v3 t4 t6 v6"), (1, 1, "t6 v6")],
)
def test_the_task_says_which_steps_are_kept(every, kept, left, scripted, tmp_path):  # noqa: F811
    task = Task([ASK], lambda *_: 0, [ASK], samples=2, rollouts_every=every, rollouts_kept=kept)
    recipe = scripted(lambda *_: "a", task, steps=6, model=replace(MICRO.model, num_layers=1))
    train(replace(recipe, eval=EvalConfig(every=3, batches=1)), tmp_path)
    assert [f"{x.kind[0]}{x.step}" for x in files_in(tmp_path / "rollouts")] == left.split()
