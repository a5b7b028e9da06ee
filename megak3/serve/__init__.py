"""OpenAI's HTTP interface, and vLLM's token route, in front of the generation engine."""

from megak3.errors import ConfigError

try:
    import aiohttp  # noqa: F401
    import pydantic  # noqa: F401
except ImportError as error:
    raise ConfigError(
        f"serving needs aiohttp and pydantic ({error}); in the clone, run: pip install '.[serve]'"
    ) from error

from megak3.serve.served import Served
from megak3.serve.server import Server

__all__ = ["Served", "Server"]
