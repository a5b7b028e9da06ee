"""`megak3 rephrase` against scripted servers on loopback, and against our own."""

import email.utils
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from megak3.cli import main
from megak3.data import Corpus

KEY, TRIAL = "sk-not-a-real-key", "Say OK."


def sentence(n):
    return f"The harbour records of Bergen list {n} ships in that cold winter."


def faithful(prompt):
    """The scripted model: it knows `sentence`, and another way to say it."""
    chunk = prompt.rpartition("The text:")[2]
    said = "In winter {} ships lay in the harbour, as Bergen has on record."
    return " ".join(said.format(n) for n in re.findall(r"list (\d+)", chunk)) or "OK"


def first(prompt):
    return int((re.findall(r"list (\d+)", prompt) or [0])[0])


@contextmanager
def serving(answer=faithful):
    """`answer(prompt)` gives a text, a text and how it ended, a status and headers, or None to hang up."""
    seen = SimpleNamespace(prompts=[], bodies=[], keys=set(), answer=answer)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (prompt := body["messages"][0]["content"]) != TRIAL:
                seen.bodies.append(body)
                seen.prompts.append(prompt)
            seen.keys.add(self.headers["Authorization"])
            if (reply := seen.answer(prompt)) is None:
                return
            one, two = (reply, "stop") if isinstance(reply, str) else reply
            status, headers = (one, two) if isinstance(one, int) else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            choice = {"message": {"content": one}, "finish_reason": two}
            self.wfile.write(json.dumps({"choices": [choice]} if status == 200 else f"no, {KEY}").encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):  # a killed client
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield seen
        finally:
            server.shutdown()


@pytest.fixture
def job(tmp_path, capsys, monkeypatch):
    """A server, and the command on `in.jsonl`. Waits between retries are noted, and skipped."""
    with serving() as job:
        job.out, job.file, job.waits = tmp_path / "out", tmp_path / "in.jsonl", []
        monkeypatch.setattr("megak3.endpoint.time", SimpleNamespace(sleep=job.waits.append, time=time.time))

        def write(*texts):
            job.file.write_text("".join(json.dumps({"text": x}) + "\n" for x in texts))

        def command(*flags):
            own = ["rephrase", job.file, "--endpoint", job.url, "--model", "m", "--out", job.out, *flags]
            return [str(x) for x in own]

        def run(*flags):
            main(command(*flags))
            return capsys.readouterr().out

        def fails(*flags):
            with pytest.raises(SystemExit, match="1"):
                run(*flags)
            return capsys.readouterr().err

        job.write, job.command, job.run, job.fails = write, command, run, fails
        job.bytes = lambda: b"".join(x.read_bytes() for x in sorted(job.out.glob("[!.]*")))
        job.texts = lambda: [json.loads(x) for x in job.bytes().splitlines()]
        job.documents = lambda: [x["document"] for x in job.texts()]
        write(*map(sentence, range(101, 107)))
        yield job


def test_altered_facts_are_rejected_and_prepare_reads_only_the_rest(job, tmp_path):
    spoil = {
        102: lambda x: x.replace("102", "120"),
        103: lambda x: x.replace("Bergen", "Oslo\x85"),
        104: lambda x: (x, "length"),
        105: lambda x: f"{x}\x1b[2J\ud83d",
        106: lambda x: f"<think>Is it 7?</think>\n{x}",
    }
    job.answer = lambda prompt: spoil.get(first(prompt), str)(faithful(prompt))
    printed = job.run("--versions", 2)
    texts = job.texts()
    assert [(x["document"], x["version"]) for x in texts] == [(1, 1), (1, 2), (6, 1), (6, 2)]
    assert texts[0]["style"] != texts[1]["style"] and texts[2]["text"] == faithful(sentence(106))
    assert {(x["source"], x["model"]) for x in texts} == {(str(job.file), "m")}
    assert Counter(map(first, job.prompts)) == {101: 2, 102: 4, 103: 4, 104: 4, 105: 4, 106: 2}
    assert len({x["seed"] for x in job.bodies}) == 20
    for reason in ("altered number", "altered name", "cut off", "garbled"):
        assert re.search(rf"{reason} +4 +2\n", printed)
    report = (job.out / ".rephrase/report.txt").read_text()
    assert "lost 102; gained 120" in report and sentence(103) in report and "\x1b" not in report
    assert "Accepted 4 of 12" in printed and job.run("--versions", 2) == printed and len(job.prompts) == 20

    main(["prepare", str(job.out), "--tokenizer", "bytes", "--out", str(tmp_path / "tokens")])
    corpus = Corpus(tmp_path / "tokens")
    assert (corpus.documents, len(corpus)) == (4, sum(len(x["text"]) + 1 for x in texts))


def test_each_chunk_follows_the_accepted_text_and_a_document_is_whole_or_absent(job):
    code = "```\n" + "x = 1\n" * 12 + "```"
    parts = [sentence(11), sentence(12), code, sentence(13)]
    job.write("\n\n".join(parts), " ", "\n\n".join(map(sentence, (21, 22, 23))), code)
    once = iter(["Wrong."])
    replies = {12: lambda x: next(once, faithful(x)), 22: lambda _: f"Wrong {len(job.prompts)}."}
    job.answer = lambda prompt: replies.get(first(prompt), faithful)(prompt)
    printed = job.run("--chunk-size", 130)
    assert [x["text"] for x in job.texts()] == ["\n\n".join(x if x == code else faithful(x) for x in parts)]
    assert Counter(map(first, job.prompts)) == {11: 1, 12: 2, 13: 1, 21: 1, 22: 3}
    assert all(f"<before>\n{faithful(sentence(11))}\n" in x for x in job.prompts if first(x) == 12)
    assert "1 empty" in printed and "no prose" in printed


def test_the_output_depends_on_neither_timing_nor_shards_nor_workers(job, tmp_path):
    job.write(*map(sentence, range(101, 125)))
    job.run("--concurrency", 1)
    expected, job.out = job.bytes(), tmp_path / "other"
    job.answer = lambda prompt: time.sleep(-first(prompt) % 3 / 100) or faithful(prompt)
    job.run("--shard-size", 300, "--workers", 2)
    assert job.bytes() == expected and len(list(job.out.glob("part*"))) == 5 and len(job.prompts) == 48
    job.out = tmp_path / "seeded"
    job.run("--seed", 1)
    assert job.bytes() != expected


def test_it_keeps_as_many_requests_open_as_it_may(job):
    meeting, room, crowded = threading.Barrier(3, timeout=30), threading.Semaphore(3), []

    def answer(prompt):
        if prompt == TRIAL:
            return "OK"
        crowded.append(not room.acquire(blocking=False))
        meeting.wait()
        room.release()
        return faithful(prompt)

    job.answer = answer
    job.run("--concurrency", 3)
    assert crowded == [False] * 6 and len(job.texts()) == 6


def test_rate_limits_and_passing_errors_cost_no_document(job):
    date = email.utils.formatdate(time.time() + 50, usegmt=True)
    script = iter([*((429, {"Retry-After": x}) for x in ("7", "0.25", date)), (503, {}), None, ("x", None)])
    job.answer = lambda prompt: "OK" if prompt == TRIAL else next(script, faithful(prompt))
    assert "Rejected" not in job.run("--concurrency", 1) and len(job.texts()) == 6
    assert job.waits[:2] == [7, 0.25] and 10 < job.waits[2] <= 50 and len(job.waits) == 6


def test_a_rate_limited_request_waits_its_turn_while_others_get_through(job):
    arrived, others = threading.Event(), threading.Event()

    def answer(prompt):
        if first(prompt) == 101 and not arrived.is_set():
            arrived.set()
            return others.wait(30) and (429, {})
        if first(prompt) == 103:
            others.set()
        return (prompt == TRIAL or arrived.wait(30)) and faithful(prompt)

    job.answer = answer
    job.run("--concurrency", 2, "--retries", 0)
    assert len(job.texts()) == 6 and len(job.prompts) == 7


def test_a_failure_of_the_server_is_no_rejection_and_a_rerun_takes_it_up(job, tmp_path, caplog):
    def prepare_warns():
        caplog.clear()
        main(["prepare", str(job.out), "--tokenizer", "bytes", "--out", str(tmp_path / "corpus")])
        return "only some of its rephrasings" in caplog.text

    job.answer = lambda prompt: {103: (500, {}), 104: (400, {})}.get(first(prompt), faithful(prompt))
    assert "failed on 1 version(s)" in job.fails() and job.documents() == [1, 2, 5, 6]
    assert prepare_warns()
    job.answer, job.prompts[:] = faithful, []
    assert re.search(r"refused request +2 +1\n", job.run())
    assert job.documents() == [1, 2, 3, 5, 6] and list(map(first, job.prompts)) == [103]
    assert not prepare_warns()


@pytest.mark.parametrize("status", [400, 401, 429, 500])
def test_a_server_that_stops_answering_stops_the_job_and_the_key_is_in_no_file(job, status, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    job.write(*map(sentence, range(101, 141)))
    job.answer = lambda prompt: faithful(prompt) if len(job.prompts) < 4 else (status, {})
    flags = ["--key-variable", "MY_KEY", "--concurrency", 1, "--retries", 1, "--shard-size", 1000]
    message = job.fails(*flags)
    assert f"HTTP {status}" in message and KEY not in message and len(job.prompts) <= 5
    assert job.documents() == [1, 2, 3] and job.keys == {f"Bearer {KEY}"}
    job.answer, job.prompts[:] = lambda prompt: (400, {}) if first(prompt) == 140 else faithful(prompt), []
    job.run(*flags, "--concurrency", 4)
    assert job.documents() == list(range(1, 40)) and min(filter(None, map(first, job.prompts))) == 104
    assert not any(KEY.encode() in x.read_bytes() for x in job.out.rglob("*") if x.is_file())


def test_it_stops_early_when_nearly_everything_is_rejected(job):
    job.write(*map(sentence, range(101, 221)))
    job.answer = lambda prompt: faithful(prompt) if first(prompt) == 101 else "I'm sorry, I cannot do that."
    flags = ["--attempts", 1, "--concurrency", 1, "--shard-size", 4000]
    for _ in range(2):
        message = job.fails(*flags)
        assert "only 1 of the last 50" in message and "refusal" in message and len(job.prompts) == 50
    assert "Accepted 1 of 120" in job.run(*flags, "--min-accepted", 0) and len(job.prompts) == 120
    job.out = job.out.with_name("small-shards")
    assert "only 1 of the last 50" in job.fails(*flags, "--shard-size", 900)


def test_a_killed_job_asks_again_only_for_what_was_in_flight(job, tmp_path):
    job.write(*(" ".join(sentence(10 * n + k) for k in range(3)) for n in range(10, 22)))
    flags = ["--chunk-size", 100, "--shard-size", 800, "--concurrency", 2]
    job.run(*flags)
    expected, asked, job.out, job.prompts[:] = job.bytes(), Counter(job.prompts), tmp_path / "killed", []
    for limit in (5, 20, 33):
        job.answer = lambda x: faithful(x) if len(job.prompts) < limit else process.kill()  # noqa: B023
        process = subprocess.Popen([sys.executable, "-m", "megak3", *job.command(*flags)])
        assert process.wait(120) == -9
        for journal in job.out.glob(".rephrase/replies-*"):
            journal.write_bytes(journal.read_bytes() + b'\n["torn')
        assert expected.startswith(job.bytes())
    job.answer = faithful
    job.run(*flags)
    assert job.bytes() == expected and set(job.prompts) == set(asked)
    assert asked.total() == 36 and len(job.prompts) <= 36 + 3 * 2


def test_other_inputs_or_settings_never_mix_with_old_results(job):
    job.answer = lambda _: (400, {})
    assert "refuses even a trivial request" in job.fails("--model", "mistyped")
    job.answer = faithful
    job.run()
    for flags in (["--seed", 1], ["--model", "n"], ["--kind", "math"], ["--verify"], ["--field", "body"]):
        assert f"was begun with another {flags[0]}" in job.fails(*flags)
    before = job.file.stat()
    job.file.write_text(job.file.read_text().replace("103", "301"))
    os.utime(job.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "another set of input files" in job.fails() and len(job.prompts) == 6


def test_bad_input_is_named_before_any_request(job, tmp_path):
    (tmp_path / "styles.jsonl").write_text('{"name": "a", "prompt": "b"}\n{"name": "c"}\n')
    for flags, message in [
        (["--styles", tmp_path / "styles.jsonl"], "styles.jsonl, line 2"),
        (["--out", tmp_path], "holds other files"),
        (["--out", job.file], "is within the input"),
        (["--key-variable", "NO_SUCH_KEY"], "set NO_SUCH_KEY"),
        (["--extra-body", "[]"], "must be a JSON object"),
        (["--versions", 0], "--versions 0"),
        (["--min-accepted", 5], "from 0 to 1"),
    ]:
        assert message in job.fails(*flags)
    job.file.write_text(json.dumps({"text": sentence(7)}) + "\n{oops\n" + json.dumps({"text": sentence(8)}))
    assert "in.jsonl, line 2" in job.fails() and not job.prompts
    assert "1 bad" in job.run("--skip-bad") and job.documents() == [1, 3]
    assert [x["text"] for x in job.texts()] == [faithful(sentence(n)) for n in (7, 8)]


def test_a_curated_folders_validation_side_is_rephrased_only_by_name(job, tmp_path):
    (held_out := tmp_path / "curated/valid").mkdir(parents=True)
    job.file.rename(held_out / "0.jsonl")
    marker = {"version": 1, "field": "text", "image_field": None, "train": [], "valid": ["valid/0.jsonl"]}
    held_out.with_name("curated.json").write_text(json.dumps(marker))
    job.file = held_out.parent
    assert "would leak into training" in job.fails() and not job.prompts
    job.file = held_out
    assert "Accepted 6 of 6" in job.run()


def test_the_raw_files_flags_do_not_apply_to_a_curated_folder(job, tmp_path):
    (kept := tmp_path / "curated/train").mkdir(parents=True)
    job.file.rename(kept / "0.jsonl")
    marker = {"version": 1, "field": "text", "train": ["train/0.jsonl"], "valid": []}
    kept.with_name("curated.json").write_text(json.dumps(marker))
    job.file = kept.parent
    assert "Accepted 6 of 6" in job.run("--field", "body", "--format", "text")


def test_own_styles_further_keys_and_the_models_verdict(job, tmp_path):
    (tmp_path / "styles.jsonl").write_text('\ufeff{"name": "log", "prompt": "Make it a {log}."}\r\n')
    verdicts = {102: "NO: it is negated.", 103: "Perhaps"}
    job.answer = lambda x: verdicts.get(first(x), "**Yes**") if "<rewriting>" in x else faithful(x)
    body = '{"seed": null, "top_p": 0.5}'
    printed = job.run("--styles", tmp_path / "styles.jsonl", "--verify", "--extra-body", body)
    assert job.documents() == [1, 4, 5, 6] and re.search(r"model's verdict +4 +2\n", printed)
    assert {x["style"] for x in job.texts()} == {"log"} and job.prompts[0].startswith("Make it a {log}.")
    assert all("seed" not in x and x["top_p"] == 0.5 for x in job.bodies)


def test_through_our_own_server(job, tmp_path):
    pytest.importorskip("aiohttp")
    pytest.importorskip("openai")
    from megak3 import load_model
    from megak3.inference import Engine
    from tests import serving as ours
    from tests.test_serve import BYTES, SERVED, xtml

    engine = ours.ScriptedEngine(lambda request: xtml(content=faithful(BYTES.decode(request.prompt))), 50)
    with ours.serving(engine, SERVED) as server:
        job.url = f"{server.url}/v1"
        job.run("--max-tokens", 200)
    assert [x["text"] for x in job.texts()] == [faithful(sentence(n)) for n in range(101, 107)]

    tiny = load_model(Path(__file__).parent / "fixtures/released/runs/sft")  # which can only babble
    with ours.serving(Engine(tiny, cache_tokens=4096), SERVED) as server:
        job.url, job.out = f"{server.url}/v1", tmp_path / "tiny"
        job.write(sentence(7))
        assert "no version was accepted" in job.fails("--max-tokens", 4, "--attempts", 1)
    assert (
        re.search("== (cut off|too short): 1 ", (job.out / ".rephrase/report.txt").read_text())
        and not job.texts()
    )


def test_marks_whose_images_are_left_behind_get_a_warning(job, capsys, caplog):
    job.write(f"<image> {sentence(101)}", sentence(102))
    main(job.command())
    assert "1 document(s) have an <image> mark" in capsys.readouterr().err + caplog.text
