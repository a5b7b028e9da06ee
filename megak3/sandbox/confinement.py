"""What a local sandbox sees of the host, and whom it runs as: bubblewrap's arguments."""

import errno
import json
import os
import platform
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from megak3.errors import ConfigError
from megak3.sandbox.supervisor import WORK, WRITABLE

USER, NOBODY = 1000, 65534

# Not /usr/local or /usr/src, where container images keep their applications.
_SYSTEM = (
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")),
    *("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
)
ETC = {
    "/etc/passwd": f"user:x:{USER}:{USER}::{WORK}:/bin/bash\n",
    "/etc/group": f"user:x:{USER}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
}
_VARIABLES = {"HOME": WORK, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
_VARIABLES["OMP_NUM_THREADS"] = "1"  # a thread for each of the host's cores would exceed the limits

_ASK = """import json, site, sys
print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, site.getsitepackages()]))"""

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # a column below, and AUDIT_ARCH
_SOCKET, _PRLIMIT = (41, 198), (302, 261)
_REFUSED = {
    # Memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The host's keyring, which no namespace hides.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Ways around this filter, and into the kernel.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}


def interpreter(python: str | None) -> tuple[str, list[str], list[str]]:
    """Its path, the folders that it needs, and those to hide: the trainer's own comes with no packages."""
    asked = python or os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    try:
        answer = subprocess.run([asked, "-I", "-c", _ASK], capture_output=True, check=True, timeout=120)
        executable, *prefixes, packages = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", "it is no Python")
        raise ConfigError(
            f"the sandbox's python={asked!r} does not run ({reason}); name a bin/python"
        ) from None
    prefixes = sorted({*prefixes, *map(os.path.realpath, prefixes)})
    # Only these, since a prefix may be a home folder.
    parts = [Path(x, name) for x in prefixes for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    shown = [str(x) for x in parts if x.exists() and str(x) not in _SYSTEM]
    hidden = [] if python else [x for x in packages if os.path.isdir(x) and _within(x, [*_SYSTEM, *shown])]
    return executable, shown, hidden


def arguments(bwrap: str, python: str | None, read_only: Sequence[str], disk: int) -> tuple[list[str], str]:
    """All but those that need a file descriptor, and the interpreter."""
    executable, shown, hidden = interpreter(python)
    for path in *shown, *read_only:
        if _within(path, [WORK]) or any(_within(x, [path]) for x in (*WRITABLE, "/proc")):
            raise ConfigError(
                f"the sandbox cannot show {path}, where it has a folder of its own; move the files"
            )
    system: list[str] = []
    for path in filter(os.path.exists, _SYSTEM):
        system += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
        )
    words = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"]
    words += ["--uid", str(USER), "--gid", str(USER), "--chdir", WORK, "--clearenv"]
    for name, value in {"PATH": f"{os.path.dirname(executable)}:/usr/bin:/bin", **_VARIABLES}.items():
        words += ["--setenv", name, value]
    words += [*system, "--proc", "/proc", "--dev", "/dev"]
    for path in WRITABLE:
        words += ["--size", str(disk), "--tmpfs", path]
    words += _read_only([*shown, *read_only])
    for path in hidden:
        words += ["--tmpfs", path, "--remount-ro", path]
    words += ["--remount-ro", "/dev"]
    return [*_unprivileged(bwrap, system, [bwrap, *shown, *read_only]), *words], executable


def _unprivileged(bwrap: str, system: list[str], needed: list[str]) -> list[str]:
    """The kernel does not limit root's processes, and lets it read root's files, even from a namespace."""
    if os.getuid() or Path("/proc/self/uid_map").read_text().split()[:2] != ["0", "0"]:
        return []
    words = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--"]
    if all(x.stat().st_mode & 1 for path in needed for x in Path(path).resolve().parents):
        return words
    # Something lies in a folder that only root may enter, so an outer sandbox shows it without that folder.
    shown = [x for x in needed if not _within(x, _SYSTEM)]
    folders = sorted({"/usr", "/etc", "/tmp", *(str(x) for path in shown for x in Path(path).parents)})
    outer = [bwrap, *(word for x in folders for word in ("--dir", x)), *system, *_read_only(shown)]
    outer += [
        "--dev",
        "/dev",
        "--bind",
        "/proc",
        "/proc",
        "--cap-add",
        "CAP_SETUID",
        "--cap-add",
        "CAP_SETGID",
    ]
    return [*outer, "--", *words]


def seccomp_filter() -> bytes:
    """Classic BPF. A refused call gives ENOSYS, to which libraries answer by trying another way."""
    if (machine := platform.machine()) not in _MACHINES:
        raise ConfigError(f"a local sandbox needs x86_64 or aarch64, not {machine}; use the E2B backend")
    column, architecture = _MACHINES[machine]
    load, equal, at_least, give = 0x20, 0x15, 0x35, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.ENOSYS)
    steps = [(load, 0, 0, 4), (equal, 1, 0, architecture), refuse]
    steps += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), refuse]  # x32's numbers
    for numbers in _REFUSED.values():
        steps += [(equal, 0, 1, numbers[column]), refuse]
    # With lower limits, the supervisor would fail, and a bad episode would be left out of training.
    steps += [(equal, 0, 4, _PRLIMIT[column]), (load, 0, 0, 16), (equal, 0, 1, 1), refuse, allow]
    # Other families, such as a virtual machine's vsock, reach beyond the network namespace.
    steps += [(equal, 1, 0, _SOCKET[column]), allow, (load, 0, 0, 16)]
    for family in socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK:
        steps += [(equal, 0, 1, family), allow]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, refuse])


def _within(path: str, folders: Sequence[str]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def _read_only(paths: Sequence[str]) -> list[str]:
    return [word for x in paths for word in ("--ro-bind", x, x)]
