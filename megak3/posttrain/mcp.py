"""The tools of a Model Context Protocol server."""

import asyncio
import base64
import importlib.util
import io
import json
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from megak3.errors import ConfigError
from megak3.posttrain.environment import Observation
from megak3.posttrain.tools import Tool, ToolError


@dataclass(frozen=True, eq=False)
class McpServer:
    """All episodes of a process share one connection. It opens with the first, and closes with the run."""

    server: str | Sequence[str | Path]
    """A URL, for streamable HTTP, or a command with its arguments, for stdio. That has no sandbox."""
    _: KW_ONLY
    only: Sequence[str] | None = None
    """The server's names of the tools to offer. None is all."""
    prefix: str = ""
    """The model sees it before each name."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For a command, which gets only PATH, HOME and the like of the trainer's own."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 60.0
    """Seconds to start and to list its tools. One that takes longer counts as dead."""

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("mcp"):
            raise ConfigError("an MCP server needs its client: pip install 'megak3[mcp]'")
        remote = isinstance(self.server, str)
        if not (re.match("https?://[^/]", str(self.server)) if remote else self.server):
            raise ConfigError(
                f"the MCP server {self.server!r} must be a URL, or a list such as ['python', 'server.py']"
            )
        if self.env if remote else self.headers:
            raise ConfigError("an MCP server's env is for a command, and its headers for a URL")
        if isinstance(self.only, str):
            raise ConfigError(f"the MCP server's only={self.only!r} must be a list of names")

    def __str__(self) -> str:
        """With no arguments, password or query, which may hold a key."""
        if not isinstance(self.server, str):
            return f"the MCP server {self.server[0]}"
        return f"the MCP server at {(url := urlsplit(self.server)).netloc.rpartition('@')[2]}{url.path}"

    async def tools(self) -> list[Tool]:
        known = _key(self) in _connections
        try:
            listed = await self._list()
        except ConnectionError:
            if not known:
                raise
            listed = await self._list()  # it died before this episode began
        names = [each.name for each in listed]
        if missing := [name for name in self.only or () if name not in names]:
            raise ConfigError(f"{self} has no tool {missing[0]}; it has {', '.join(names)}")
        return [
            Tool(
                re.sub(r"[^\w.-]", "_", self.prefix + each.name),
                each.description or "",
                each.input_schema,
                partial(self._call, each.name),
            )
            for each in listed
            if self.only is None or each.name in self.only
        ]

    async def _list(self) -> list[Any]:
        async def pages(client: Any) -> list[Any]:
            found, cursor = [], None
            while True:
                page = await client.list_tools(cursor=cursor)
                found += page.tools
                if not (cursor := page.next_cursor):
                    return found

        return await self._connection().ask(pages, self.timeout)

    async def _call(self, name: str, /, **arguments: Any) -> Observation:
        import mcp

        try:
            result = await self._connection().ask(lambda client: client.call_tool(name, arguments))
        except mcp.MCPError as error:
            if error.code == mcp.types.INVALID_PARAMS:
                raise ToolError(error.message) from None
            raise
        parts = [_shown(block) for block in result.content]
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        texts = [part for part in parts if isinstance(part, str)]
        if result.is_error:
            raise ToolError("\n".join(texts))
        return "\n".join(texts) if len(texts) == len(parts) else parts

    def _connection(self) -> "_Connection":
        if _key(self) not in _connections:
            _connections[_key(self)] = _Connection(self)
        return _connections[_key(self)]


class _Connection:
    """One task holds it open, as the client must be left where it was entered. The run's end cancels it."""

    def __init__(self, server: McpServer) -> None:
        self._server, self._key = server, _key(server)
        self._client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.ensure_future(self._hold())

    async def ask(self, request: Callable[[Any], Awaitable[Any]], timeout: float | None = None) -> Any:
        """Raises ConnectionError if the server is gone. The next request then connects anew."""
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        async def answer() -> Any:
            return await request(await asyncio.shield(self._client))

        asked = asyncio.ensure_future(answer())
        try:
            await asyncio.wait([asked, self._holder], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if asked.done():
                return asked.result()
            reason = self._holder.result() if self._holder.done() else f"no answer in {timeout:g} s"
        except (ConnectionClosedError, SessionNotFoundError) as error:
            reason = str(error)
        finally:
            asked.cancel()
        if self._forget():
            self._holder.cancel()
        raise ConnectionError(f"{self._server} is not there: {reason}")

    async def _hold(self) -> str:
        """Gives why it ended."""
        try:
            async with _client(self._server) as client:
                self._client.set_result(client)
                return await asyncio.Future()
        except (Exception, asyncio.CancelledError) as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            return f"{type(error).__name__}: {error}" if isinstance(error, Exception) else "it was closed"
        finally:
            self._forget()

    def _forget(self) -> bool:
        return _connections.get(self._key) is self and bool(_connections.pop(self._key))


_connections: dict[tuple[McpServer, asyncio.AbstractEventLoop], _Connection] = {}


def _key(server: McpServer) -> tuple[McpServer, asyncio.AbstractEventLoop]:
    return server, asyncio.get_running_loop()


@asynccontextmanager
async def _client(server: McpServer) -> AsyncIterator[Any]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if not isinstance(server.server, str):
        command, *args = map(str, server.server)
        parameters = StdioServerParameters(command=command, args=args, env=dict(server.env))
        async with Client(stdio_client(parameters, sys.__stderr__ or sys.stderr), cache=None) as client:
            yield client
        return
    # The harness times each call, and the task's `workers` bounds their number.
    timeout, limits = httpx2.Timeout(None, connect=server.timeout), httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(headers=dict(server.headers), timeout=timeout, limits=limits) as http:
        transport = streamable_http_client(
            server.server, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        async with Client(transport, cache=None) as client:
            yield client


def _shown(block: Any) -> str | Image.Image:
    content = block.resource if block.type == "resource" else block
    if hasattr(content, "text"):
        return content.text
    if block.type == "resource_link":
        return f"{block.name}: {block.uri}"
    if (kind := content.mime_type or "binary").startswith("image/") and "svg" not in kind:
        image = Image.open(io.BytesIO(base64.b64decode(block.data if block is content else content.blob)))
        image.load()
        return image
    return f"[{kind} content, which cannot be shown]"
