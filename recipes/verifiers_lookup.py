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


class LookupTask(vf.Task[LookupData]):
    @classmethod
    def toolsets(cls, config: vf.TaskConfig) -> list[vf.Toolset]:
        return [Codes(vf.ToolsetConfig())]

    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == code_of(self.data.key))


if __name__ == "__main__":  # verifiers starts the tool's server so
    Codes.run()
