"""A server on loopback, and an engine that says what a test wants a model to say."""

import http.client
import itertools
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from megak3.errors import ConfigError
from megak3.inference import Output
from megak3.parallel import Mesh
from megak3.serve import Server


class ScriptedEngine:
    """`script(request)` gives a reply's ids, and a step gives `stride` of them to every request."""

    max_length, routes, model = 4096, False, SimpleNamespace(mesh=Mesh())

    def __init__(self, script, stride=1):
        self.script, self.stride = script, stride
        self.requests, self.cancelled, self.running = [], [], {}

    @property
    def busy(self):
        return bool(self.running)

    def check(self, request):
        if max(request.prompt) >= 100_000:
            raise ConfigError("the prompt has an id beyond the vocabulary")

    def submit(self, request):
        number = len(self.requests)
        self.requests.append(request)
        self.running[number] = enumerate(self.script(request), 1)
        return number

    def cancel(self, number):
        del self.running[number]
        self.cancelled.append(number)

    def step(self):
        time.sleep(0.0002)  # as a real step does, it lets the other threads run
        return [self._advance(number, self.requests[number]) for number in list(self.running)]

    def _advance(self, number, request):
        output = Output(number)
        for count, token in itertools.islice(self.running[number], self.stride):
            if token is None:  # the model takes its time
                continue
            output.tokens.append(token)
            output.logprobs.append(-count / 8)
            if request.top_logprobs:
                top = [(token, -count / 8), (token + 1, -count), (token + 2, -float("inf"))]
                output.top_logprobs.append(top[: request.top_logprobs])
            if token in request.stop_ids or count == request.max_tokens:
                output.finish = "stop" if token in request.stop_ids else "length"
                del self.running[number]
                break
        return output


@contextmanager
def serving(engine, served, **options):
    """The server, with the engine on a thread. Its `errors` has what `run` raised."""
    done = threading.Event()

    def run():
        try:
            server.run(done.is_set)
        except Exception as error:
            server.errors.append(error)

    with Server(engine, served, **options) as server:
        server.errors, thread = [], threading.Thread(target=run)
        thread.start()
        try:
            yield server
        finally:
            done.set()
            thread.join()


def send(url, path, body=None, headers=(), method="POST"):
    """The open connection. `body` is bytes, or else goes as JSON."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(method, path, data, dict(headers))
    return connection


def call(url, path, body=None, headers=(), method="POST"):
    """The status and the JSON."""
    connection = send(url, path, body, headers, method)
    response = connection.getresponse()
    result = response.status, json.loads(response.read())
    connection.close()
    return result


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
