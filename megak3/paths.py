"""What a path on the command line may look like, and how a folder's names reach the disk."""

import os
import re
from pathlib import Path

from megak3.errors import ConfigError


def require_local(path: Path | str, flag: str) -> None:
    """Refuse what a user would not mean as a folder's name, though the file system would take it for one."""
    text = os.fspath(path)
    # `Path` joins the two slashes. fsspec chains its schemes with two colons.
    if url := re.match(r"\s*((?:\w+::)*[A-Za-z][\w+.-]+):(?:/+|$)(.*)", text):
        raise ConfigError(
            f"{flag} {url[1]}://{url[2]} is a URL, and megak3 reads and writes only local paths; "
            "mount the storage, or copy the files"
        )
    if re.match(r"([\w.-]+@)?[\w.-]{2,}:[/~]", text):
        raise ConfigError(f"{flag} {text} is on another host; mount the storage, or copy the files")
    if os.path.expanduser(text) != text:
        raise ConfigError(f"{flag} {text}: no shell has expanded the ~; write the home directory out")


def sync_directory(path: Path) -> None:
    """So that its names, too, outlast a node that loses power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
