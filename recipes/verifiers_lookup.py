"""A verifiers environment that knows nothing of megak3: report a code that only a tool knows."""

import zlib

import verifiers.v1 as vf


def code_of(key: str) -> str:
    return f"{zlib.crc32(key.encode()) % 1000:03d}"


class Codes(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def lookup(self, key: str) -> str:
        """Gives the code of a key."""
        return code_of(key)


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
