"""An MCP server for the tests: on stdio, or on the listening socket whose descriptor it is given."""

import asyncio
import io
import os
import socket
import sys

import PIL.Image
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, meeting = MCPServer("test", log_level="CRITICAL"), asyncio.Barrier(4)


@server.tool()
async def meet() -> int:
    """Answers once four calls are under way."""
    await meeting.wait()
    return os.getpid()


@server.tool()
def root(self: int) -> float:
    if self < 0:
        raise ToolError("it is negative")
    return self**0.5


@server.tool()
def draw():
    PIL.Image.new("RGB", (4, 2), "red").save(data := io.BytesIO(), "PNG")
    return ["Here:", Image(data=data.getvalue(), format="png")]


@server.tool()
def token(context: Context) -> str:
    request = context.request_context.request
    return request.headers["token"] if request else os.environ["TOKEN"] + os.environ.get("OTHER", "")


@server.tool()
def die():
    os._exit(1)


if sys.argv[1:]:
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
