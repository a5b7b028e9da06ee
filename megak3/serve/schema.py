"""What a request may hold. A key that is not listed here is refused by name, and null is an absent key."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from megak3.data.conversation import shown
from megak3.serve.errors import ApiError, check_length

MAX_CHOICES = 1024  # of one request: its prompts times `n`

T = TypeVar("T")
Items = Annotated[list[T], Field(max_length=16384, fail_fast=True)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    harmless: ClassVar[tuple[str, ...]] = ()
    """Keys that change no result, whatever they say."""
    neutral: ClassVar[dict[str, Any]] = {}
    """Keys that are not supported, each with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: _whole(x) for key, x in given.items() if x is not None and key not in cls.harmless}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in known and value != cls.neutral.get(key):
                other = f", or send {shown(cls.neutral[key])}" if key in cls.neutral else ""
                raise PydanticCustomError(
                    "unsupported", "is not supported; leave it out{other}", {"key": key[:60], "other": other}
                )
        return given


def _whole(value: Any) -> Any:
    """In JSON, 8.0 is an integer too."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _as_given(value: Any, check: Any) -> Any:
    """The prompt shows these objects, with their keys in the client's order."""
    harmless = check(value).harmless
    return {key: x for key, x in value.items() if key not in harmless}


def _seed(value: int) -> int | None:
    """vLLM and llama.cpp take -1 for a random seed, so many clients send it by default."""
    return None if value == -1 else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _listed(value)


def _prompt(value: Any, check: Any, info: ValidationInfo) -> Any:
    """Looking at millions of ids would keep every other thread waiting, so their number comes first."""
    if isinstance(value, list):
        check_length(len(value), info.context or 0, info.field_name or "prompt")
    try:
        return check(value)
    except ValidationError:
        text = "a string, or " * (info.field_name != "token_ids")
        raise ValueError(f"must be {text}an array of token ids") from None


def _parts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("must be a string, or an array of text and image_url parts")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _inline(url: str) -> str:
    if not url.startswith("data:") or ";base64," not in url[:256]:
        raise ValueError("must be a base64 data: URL, since the server downloads nothing and opens no file")
    return url


class ImageUrl(Object):
    url: Annotated[str, AfterValidator(_inline)]
    detail: Literal["auto", "high"] = Field("auto", exclude=True)


class Part(Object):
    harmless = ("cache_control",)
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _filled(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"must have `{self.type}` beside its `type`, and nothing else")
        return self


class Function(Object):
    neutral: ClassVar = {"strict": False}  # nothing constrains the decoding
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Object):
    harmless = ("cache_control",)
    type: Literal["function"]
    function: Function


Tools = Items[Annotated[Tool, WrapValidator(_as_given)]]


class Called(Object):
    harmless = ("parsed_arguments",)
    name: str
    arguments: Any = None


class ToolCall(Object):
    harmless = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Object):
    harmless = ("cache_control", "parsed", "annotations", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(_parts)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    tools: Tools | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        owners = dict.fromkeys(["reasoning_content", "reasoning", "tool_calls"], "assistant")
        for key, role in (owners | {"tool_call_id": "tool", "tools": "system"}).items():
            if getattr(self, key) and self.role != role:
                raise ValueError(f"has `{key}`, which belongs to the role {role}")
        if self.model_fields_set <= {"role", "name", "tool_call_id"}:
            raise ValueError("needs a `content`")
        if self.reasoning and self.reasoning_content not in (None, "", self.reasoning):
            raise ValueError("has a `reasoning` and a `reasoning_content` that differ; send one")
        return self

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"tools": self.tools}


class JsonSchema(Object):
    harmless = ("name", "description")
    neutral: ClassVar = {"strict": False}
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> "ResponseFormat":
        if self.json_schema and self.type != "json_schema":
            raise ValueError("has a `json_schema`, so its `type` must be json_schema")
        return self


class StreamOptions(Object):
    harmless = ("include_obfuscation",)
    neutral: ClassVar = {"continuous_usage_stats": False}
    include_usage: bool = False


class Sampling(Object):
    """None takes the model's default."""

    neutral: ClassVar = {
        **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "min_tokens"], 0),
        **dict.fromkeys(["repetition_penalty", "length_penalty", "best_of"], 1),
        **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], False),
        **{"logit_bias": {}, "suffix": "", "modalities": ["text"], "skip_special_tokens": False},
    }
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(_seed)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=32, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    stop_token_ids: Annotated[Ids, Field(max_length=256)] = []
    ignore_eos: bool = False


class Body(Object):
    harmless = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "priority"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    request_id: Annotated[str, Field(max_length=256)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] = ""


class CompletionBody(Sampling, Body):
    harmless = Body.harmless
    neutral: ClassVar = Sampling.neutral | {"add_special_tokens": False}
    prompt: Annotated[
        list[Annotated[str | Ids, WrapValidator(_prompt)]],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    logprobs: TopCount | None = None


class ChatBody(Sampling, Body):
    harmless = Body.harmless
    neutral: ClassVar = CompletionBody.neutral | {
        "add_generation_prompt": True,
        "continue_final_message": False,
    }
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    response_format: Annotated[ResponseFormat, WrapValidator(_as_given)] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class TokenSampling(Sampling):
    harmless = ("skip_special_tokens", "detokenize")
    logprobs: TopCount | None = None
    routed_experts_prompt_start: Annotated[int, Field(ge=0)] = 0


class TokenBody(Body):
    neutral: ClassVar = {"output_mode": "tokens"}
    token_ids: Annotated[Ids, WrapValidator(_prompt)]
    sampling_params: TokenSampling = TokenSampling()


B = TypeVar("B", bound=Object)


def parse(kind: type[B], data: bytes, limit: int) -> B:
    """`limit` is the engine's longest text."""
    try:
        given = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not JSON in UTF-8: {error}") from None
    return checked(kind, given, limit)


def checked(kind: type[B], given: Any, limit: int = 0) -> B:
    try:
        return kind.model_validate(given, context=limit)
    except ValidationError as errors:
        first = errors.errors(include_url=False)[0]
    unsupported = first["type"] == "unsupported"
    place = (*first["loc"], first["ctx"]["key"]) if unsupported else first["loc"]
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in place).lstrip(".")
    problem = {"missing": "is missing", "model_type": "must be a JSON object"}.get(first["type"])
    problem = problem or first["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    name = f"`{param}`" if param else "the body"
    message = f"{name}{':' * problem[0].isupper()} {problem}"
    raise ApiError(message, param or None, code="unsupported_parameter" if unsupported else None)
