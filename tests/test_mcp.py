"""Tools from a real MCP server, over both transports."""

import asyncio
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from megak3.errors import ConfigError, TrainingError
from megak3.posttrain import Call, Harness, McpServer, Prompt, Task, ToolError, play
from megak3.posttrain.workers import Workers
from tests.test_sandbox import eventually

pytest.importorskip("mcp")

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]
ASK = Prompt([{"role": "user", "content": "Go."}])


def played(server, *calls):
    turns, task = iter([*calls, "Done."]), Task([ASK], lambda *_: 1, harness=Harness([server]))
    return play(task, ASK, lambda _: next(turns))[1]


@pytest.fixture(params=["stdio", "http"])
def served(request, monkeypatch):
    """The server, and what starts it again."""
    monkeypatch.setenv("OTHER", "leaked")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    if request.param == "stdio":
        yield McpServer(COMMAND, env={"TOKEN": "t"}), lambda: None
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        processes, number = [], listener.fileno()

        def start():
            processes.append(subprocess.Popen([*COMMAND, str(number)], pass_fds=[number]))

        start()
        yield McpServer(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", headers={"token": "t"}), start
        for process in processes:
            process.kill()
            process.wait()


def test_episodes_share_a_server_that_may_die_and_ends_with_the_run(served):
    (server, restart), workers = served, Workers(4)

    async def episode(name, /, **arguments):
        return await {x.name: x for x in await server.tools()}[name].run(**arguments)

    async def run():
        (first,) = set(await asyncio.gather(*(episode("meet") for _ in range(4))))
        assert await episode("token") == "t" and await episode("root", self=9) == "3.0"
        with pytest.raises(ToolError, match="it is negative"):
            await episode("root", self=-1)
        text, image = await episode("draw")
        assert (text, image.size, image.getpixel((0, 0))) == ("Here:", (4, 2), (255, 0, 0))
        with pytest.raises(ConnectionError, match="is not there"):
            await episode("die")
        restart()
        (second,) = set(await asyncio.gather(*(episode("meet") for _ in range(4))))
        assert second != first
        return second

    try:
        pid = workers.start(run()).result(120)
        assert pickle.loads(pickle.dumps(server)).server == server.server
    finally:
        workers.close()
    if server.env:
        eventually(lambda: not Path("/proc", pid).exists())


def test_a_harness_offers_the_chosen_tools_with_their_schemas():
    server = McpServer(COMMAND, only=["root", "draw"], prefix="my.")
    trajectory = played(
        server, Call("my.root", {"self": "x"}), Call("my.root", {"self": -1}), Call("my.draw", {})
    )
    assert [x["function"]["name"] for x in trajectory.tools] == ["my.root", "my.draw"]
    wrong, negative, drawn = (x["content"] for x in trajectory.messages if x["role"] == "tool")
    assert "must be of type integer" in wrong and negative.startswith("Error: ")
    assert [part["type"] for part in drawn] == ["text", "image_url"]


def test_a_server_that_cannot_start_is_named_without_its_arguments():
    for command, reason in (
        (["/none"], "FileNotFoundError"),
        (["true"], "closed"),
        (["sleep", "9"], "no answer"),
    ):
        with pytest.raises(TrainingError, match=rf"server {command[0]} is not there: .*{reason}"):
            played(McpServer(command, timeout=0.2 if command[1:] else 60))
    assert str(McpServer("http://me:key@127.0.0.1:1/mcp?key=2")) == "the MCP server at 127.0.0.1:1/mcp"
    with pytest.raises(ConfigError, match="a URL, or a list"):
        McpServer("python server.py")
