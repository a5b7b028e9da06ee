"""Rewrites one shard's documents, many at once. Every reply is journalled, and a rerun replays those."""

import json
import logging
import threading
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from megak3.endpoint import Completion, Endpoint, EndpointError, RateLimited
from megak3.errors import DataError, Megak3Error
from megak3.rephrasing.rewrite import Settings, Version, digest, rewrite
from megak3.rephrasing.store import Store, read, write

_FIRST_LOOK, _WINDOW = 50, 500  # versions after which, and over which, the accepted share is judged
_MOST_FAILURES = 50  # versions in a row
_INTERVAL = 10.0  # seconds between progress lines

log = logging.getLogger("megak3")


@dataclass(frozen=True)
class Job:
    store: Store
    settings: Settings
    endpoint: Endpoint
    min_accepted: float
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    """Why each of a worker's last versions was given up, or "". It outlasts a shard, which may have few."""

    def send(self, prompt: str, seed: int, retries: int) -> Completion:
        body = {"temperature": self.settings.temperature, "seed": seed, **self.settings.extra_body}
        body = {key: value for key, value in body.items() if value is not None}
        return replace(self.endpoint, settings=body, retries=retries).ask(
            [{"role": "user", "content": prompt}]
        )

    def try_server(self) -> None:
        if (reply := self.send("Say OK.", 0, min(3, self.endpoint.retries))).finish == "refused":
            raise EndpointError(f"{self.endpoint.url} refuses even a trivial request: {reply.text}")


def run_shard(job: Job, number: int) -> None:
    tally, journal = job.store.file("tally", number), job.store.file("replies", number)
    if not tally.exists() or next(read(tally))["unfinished"]:
        with _Journal(journal) as replies:
            _Shard(job, number, replies).run()
    journal.unlink(missing_ok=True)


class _Journal:
    def __init__(self, path: Path) -> None:
        self.replies: dict[str, Completion] = {}
        self.file, self.lock = path.open("a+b"), threading.Lock()
        self.file.seek(0)
        for line in self.file:
            with suppress(ValueError):  # a kill may tear a line, whose request is then sent again
                key, *reply = json.loads(line)
                self.replies[key] = Completion(*reply)

    def add(self, key: str, reply: Completion) -> None:
        with self.lock:
            self.file.write(b"\n" + json.dumps([key, *reply]).encode())
            self.file.flush()

    def __enter__(self) -> "_Journal":
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.file.close()


class _Halted(Exception):
    pass


class _Shard:
    def __init__(self, job: Job, number: int, journal: _Journal) -> None:
        self.job, self.number, self.journal = job, number, journal
        self.documents = list(read(job.store.file("input", number)))
        self.tasks = [(x, y) for x in range(len(self.documents)) for y in range(job.settings.versions)]
        self.finished: dict[tuple[int, int], Version] = {}
        self.failure: EndpointError | None = None
        self.failures = self.answers = 0
        self.halt: BaseException | None = None
        self.lock = threading.Lock()

    def run(self) -> None:
        concurrency, sizes = self.job.endpoint.concurrency, [len(x["text"]) for x in self.documents]
        # A document's chunks go one by one, so a long one that started last would end up running alone.
        long = sum(sizes) * self.job.settings.versions / concurrency / 4
        waiting = deque(sorted(self.tasks, key=lambda task: sizes[task[0]] < long))
        threads = [
            threading.Thread(target=self._work, args=(waiting,), name="rephrase", daemon=True)
            for _ in range(min(concurrency, len(waiting)))
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.join(_INTERVAL) or thread.is_alive():  # type: ignore[func-returns-value]
                    done = [version.text is not None for version in list(self.finished.values())]
                    log.info(f"shard {self.number}: {len(done):,} of {len(self.tasks):,} versions done, "
                             f"{sum(done):,} accepted")  # fmt: skip
        except BaseException as error:
            self.halt = error
            waiting.clear()
            raise
        self._write()
        if left := len(self.tasks) - len(self.finished):
            raise self.halt or DataError(
                f"the server failed on {left:,} version(s) in shard {self.number}: {self.failure}. "
                "The same command asks for those again"
            )

    def _work(self, waiting: deque[tuple[int, int]]) -> None:
        """After a halt it goes on through the journal, so that the output has all that was finished."""
        while True:
            try:
                document, number = task = waiting.popleft()
            except IndexError:
                return
            try:
                text, ask = self.documents[document]["text"], partial(self._ask, document)
                self._finish(task, rewrite(text, number, self.job.settings, ask))
            except _Halted:
                pass
            except EndpointError as error:
                with self.lock:
                    self.failure, self.failures = error, self.failures + 1
                    if self.failures >= _MOST_FAILURES:
                        self._server_failed(str(error))
            except Exception as error:
                self.halt = self.halt or error

    def _finish(self, task: tuple[int, int], version: Version) -> None:
        with self.lock:
            self.finished[task] = version
            if version.text is None and version.rejected[-1].reason == "no prose":
                return  # it cost nothing
            self.job.recent.append(version.rejected[-1].reason if version.text is None else "")
            accepted, count = self.job.recent.count(""), len(self.job.recent)
            if count >= _FIRST_LOOK and accepted < self.job.min_accepted * count and not self.halt:
                reason = Counter(filter(None, self.job.recent)).most_common(1)[0][0]
                self.halt = Megak3Error(
                    f"stopped early: only {accepted} of the last {count} versions were accepted, and the "
                    f"commonest reason is: {reason}. Read the report, then try another model or other "
                    "settings with a new --out, or go on with --min-accepted 0"
                )

    def _ask(self, document: int, prompt: str, seed: int) -> Completion:
        key = digest(f"{document} {seed} {prompt}")[:32]
        if reply := self.journal.replies.get(key):
            return reply
        while reply is None:
            if self.halt:
                raise _Halted
            answers = self.answers
            try:
                reply = self.job.send(prompt, seed, self.job.endpoint.retries)
            except EndpointError as error:
                # Under a rate limit that others get through, its turn will come.
                if not isinstance(error, RateLimited) or self.answers == answers:
                    self._require_server(str(error))
                    raise
        if reply.finish == "refused":
            self._require_server(f"{self.job.endpoint.url} refuses every request: {reply.text}")
        self.failures, self.answers = 0, self.answers + 1
        self.journal.add(key, reply)
        return reply

    def _require_server(self, problem: str) -> None:
        """Tells a fault of the server, the key or a setting from one of the document."""
        with suppress(EndpointError):
            if not self.halt:
                return self.job.try_server()
        self._server_failed(problem)
        raise _Halted

    def _server_failed(self, problem: str) -> None:
        self.halt = self.halt or EndpointError(f"{problem}. Finished work is kept; the same command resumes")

    def _write(self) -> None:
        texts, rejections, given_up = list[dict[str, Any]](), list[dict[str, Any]](), Counter[str]()
        for (index, number), version in sorted(self.finished.items()):
            origin = {key: value for key, value in self.documents[index].items() if key != "text"}
            origin |= {"version": number + 1, "style": version.style, "viewpoint": version.viewpoint}
            rejections += [origin | rejected._asdict() for rejected in version.rejected]
            if version.text is None:
                given_up[version.rejected[-1].reason] += 1
            else:
                texts.append({"text": version.text, **origin, "model": self.job.settings.model})
        store, replies = self.job.store, Counter(x["reason"] for x in rejections)
        if texts:
            write(store.texts(self.number), texts)
        write(store.file("rejected", self.number), rejections)
        tally = {"accepted": len(texts), "unfinished": len(self.tasks) - len(self.finished)}
        write(store.file("tally", self.number), [tally | {"given_up": given_up, "replies": replies}])
