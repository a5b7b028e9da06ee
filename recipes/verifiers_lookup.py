"""A verifiers environment, which imports nothing of megak3's: report a code that only a tool knows."""

import zlib
from typing import Any

import verifiers.v1 as vf


def code_of(key: str) -> str:
    return f"{zlib.crc32(key.encode()) % 1000:03d}"


class Codes(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def lookup(self, key: str) -> str:
        """Gives the code of a key."""
        return code_of(key)

    def register(self, mcp: Any) -> None:
        """The tiny model knows the tool by one declaration only, and MCP's own has titles in it."""
        super().register(mcp)
        schema = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
        mcp._tool_manager.get_tool("lookup").parameters = schema | {"additionalProperties": False}


class LookupData(vf.TaskData):
    key: str


class LookupConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class LookupTask(vf.Task[LookupData, vf.State, LookupConfig]):
    @classmethod
    def toolsets(cls, config: LookupConfig) -> list[vf.Toolset]:
        return [Codes(config.tools)]

    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == code_of(self.data.key))


if __name__ == "__main__":  # the tool's server, on loopback at MCP_PORT
    Codes.run()
