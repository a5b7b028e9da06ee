"""Where a tokenizer's files keep its chat templates, and which of them count."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from io import BytesIO, TextIOWrapper
from pathlib import Path

from megak3.errors import DataError

NAMED = "additional_chat_templates/"  # transformers saves all templates but the default one there
TOOL_USE = f"{NAMED}tool_use.jinja"
_DEFAULT, _CONFIG = "chat_template.jinja", "tokenizer_config.json"


def chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Jinja sources by name; a single one is `default`. As in transformers, .jinja files replace the rest."""
    templates: dict[str, str] = {}
    own: dict[str, str] = {}
    try:
        for name in ("chat_template.json", _CONFIG):
            found = json.loads(files.get(name) or b"{}").get("chat_template") or {}
            if isinstance(found, list):
                found = {entry["name"]: entry["template"] for entry in found}
            templates |= {"default": found} if isinstance(found, str) else found
        for name, source in files.items():
            if source and (name == _DEFAULT or name.startswith(NAMED)):
                text = TextIOWrapper(BytesIO(source), "utf-8-sig").read()
                own["default" if name == _DEFAULT else Path(name).stem] = text
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"the tokenizer's {name} has no usable chat_template ({error}); repair it") from None
    return own or templates


def named_templates(folder: Path) -> dict[str, Path]:
    return {NAMED + path.name: path for path in sorted(folder.glob(f"{NAMED}[!.]*.jinja"))}


def flattened(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Beside named templates, all move into the config: corpora and checkpoints keep no subfolders."""
    if not any(name.startswith(NAMED) for name in files):
        # transformers would make tokens of a byte order mark
        return {name: x.removeprefix(BOM_UTF8) if name == _DEFAULT else x for name, x in files.items()}
    listed = [{"name": name, "template": source} for name, source in chat_templates(files).items()]
    config = json.loads(files.get(_CONFIG) or b"{}") | {"chat_template": listed}
    kept = {name: x for name, x in files.items() if not name.startswith((NAMED, "chat_template."))}
    return kept | {_CONFIG: json.dumps(config, indent=2).encode()}
