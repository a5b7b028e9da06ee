"""What every backend promises, and then each one's own. Every unruly program here ends by itself."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from shlex import quote

import pytest

from megak3.errors import ConfigError
from megak3.sandbox import E2B, Bubblewrap, Limits, RequestError, Result, SandboxError
from tests.sandboxes import backend, local, server  # noqa: F401

# ruff: noqa: F811

MB = 1 << 20


def python(source):
    return f"python3 -c {quote(source)}"


def running(marker):
    """How many of the host's processes have it as their name."""
    found = 0
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += file.read_bytes().startswith(marker.encode())
    return found


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_commands_and_files(backend):
    data, name = bytes(range(256)) * 300, "-a folder/it's $é\n"
    with backend().create() as sandbox:
        sandbox.write(name, data)
        assert sandbox.read(name) == data
        result = sandbox.run("cat; printf 'é\\377' >&2; exit 3", "in\r\n")
        assert result == Result(3, "in\r\n", "é\ufffd") and str(result).endswith("\n[exit code 3]")
        for bad in lambda: sandbox.read("none"), lambda: sandbox.write(".", ""), lambda: sandbox.run("\0"):
            with pytest.raises(RequestError):
                bad()
    with pytest.raises(SandboxError, match="killed"):
        sandbox.run("true")


def test_a_forks_writes_never_reach_its_parent(backend):
    with backend().create() as parent:
        parent.run("echo both >a; ln a link; echo both >b")
        with parent.fork() as child:
            child.run("echo child >>link; rm b; touch c")
            assert parent.run("touch d; cat a b; ls").stdout.split() == [
                "both",
                "both",
                "a",
                "b",
                "d",
                "link",
            ]
            parent.kill()
            assert child.run("cat a; ls").stdout.split() == ["both", "child", "a", "c", "link"]


def test_a_snapshot_outlives_its_sandbox_and_moves_with_its_folder(backend, tmp_path):
    (folder := tmp_path / "here").mkdir()
    with backend().create() as sandbox:
        sandbox.run("echo 'echo then' >a; chmod +x a")
        sandbox.pause()
        with pytest.raises(SandboxError, match="paused"):
            sandbox.run("true")
        sandbox.resume()
        snapshot = json.loads(json.dumps(sandbox.snapshot(folder)))
        assert sandbox.run("rm a").exit_code == 0
    moved = folder.rename(tmp_path / "there")
    for _ in range(2):
        with backend().restore(snapshot, moved) as copy:
            assert copy.run("./a; rm a").stdout == "then\n"
    with pytest.raises(SandboxError, match="later megak3"):
        backend().restore(snapshot | {"version": 2}, moved)
    backend().delete(snapshot)
    shutil.rmtree(moved)
    with pytest.raises(SandboxError, match=r"cannot read|not found"):
        backend().restore(snapshot, moved)


def test_a_program_that_loops_fills_memory_forks_or_floods_is_stopped(backend):
    breed = """import os, time
for n in range(100):
    try: os.fork() or (time.sleep(20), os._exit(0))
    except OSError: break
print(n, flush=True); os.killpg(0, 9)"""
    with backend(memory=64 * MB, processes=16, output=1000, disk=MB).create() as sandbox:
        loop = sandbox.run("trap '' TERM; while ((SECONDS < 20)); do :; done", seconds=0.3)
        assert loop.stopped == "time" and loop.exit_code
        assert "MemoryError" in sandbox.run(python("x = b'x' * 200_000_000")).stderr
        assert 8 < int(sandbox.run(python(breed)).stdout) < 16
        flood = sandbox.run("yes | head -c 2000000")
        assert (flood.stopped, flood.stdout) == ("output", "y\n" * 500) and flood.exit_code
        assert sandbox.run("head -c 2000000 /dev/zero >big").exit_code
        assert sandbox.run("rm big; echo sound") == Result(0, "sound\n", "")


def test_the_hosts_files_variables_and_ports_are_out_of_reach(backend, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("TESTS_OWN", "mine")
    with socket.create_server(("127.0.0.1", 0)) as listener, backend().create() as sandbox:
        found = sandbox.run(f"cat {secret} {__file__}; env; cat /proc/*/environ")
        assert "mine" not in found.stdout and found.stderr.count("No such file") >= 2
        call = python(f"import socket; socket.create_connection({listener.getsockname()}, 5)")
        assert "ConnectionRefusedError" in sandbox.run(call).stderr
        socket.create_connection(listener.getsockname()).close()  # from here it answers


def test_planted_links_and_pipes_mislead_nobody(backend, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (secret := outside / "secret").write_text("the host's own")
    with backend().create() as first:
        first.run(f"ln -s {secret} file; ln -s {outside} folder; mkfifo pipe; ln -s /dev/zero zero")
        snapshot = first.snapshot(tmp_path)
    with backend().restore(snapshot, tmp_path) as second, second.fork() as sandbox:
        for name in "file", "folder/secret", "pipe", "zero":
            with pytest.raises(RequestError, match="no file"):
                sandbox.read(name)
        for name in "file", "folder/new", "pipe":
            with suppress(RequestError):
                sandbox.write(name, "planted")
        assert sandbox.read("pipe") == b"planted"
    assert os.listdir(outside) == ["secret"] and secret.read_text() == "the host's own"
    assert not any(b"host's own" in x.read_bytes() for x in tmp_path.glob("*.tar"))


def test_local_limits_hold_for_all_processes_and_files_together(local):
    hog = python("import time; x = b'x' * 40_000_000; time.sleep(20)")
    with local(memory=64 * MB, disk=MB).create() as sandbox:
        assert sandbox.run(f"touch kept; {hog} & {hog} & wait").stopped == "memory"
        for folder in ".", "/tmp", "/dev/shm":
            fill = f"cd {folder}; for n in 1 2 3; do head -c 400000 /dev/zero >$n; done; rm 1 2 3"
            assert "No space left" in sandbox.run(fill).stderr
        assert sandbox.run("touch {1..300}").stopped == "disk"
        assert sandbox.run("touch {,/dev,/etc,/usr/bin}/x").stderr.count("Read-only") == 4
        assert sandbox.run("ls; chmod 0 kept .").stdout == sandbox.run("ls; chmod 700 .").stdout == "kept\n"
        sandbox.run(python("import os\nfor _ in range(24): os.mkdir('x' * 200); os.chdir('x' * 200)"))
        assert sandbox.run("rm -r x*; ls") == Result(
            0, "kept\n", "[some files of earlier commands could not be kept]\n"
        )


def test_a_local_program_cannot_get_around_its_supervisor(local):
    attempts = """import os, resource, socket
for attempt in (lambda: os.memfd_create(''), lambda: socket.socket(socket.AF_VSOCK),
        lambda: os.stat('/proc/1/fd/1'), lambda: resource.prlimit(1, resource.RLIMIT_FSIZE, (0, 0))):
    try: attempt()
    except OSError as error: print(error.errno)"""
    with local().create() as sandbox:
        result = sandbox.run(f"kill -INT 1; kill -STOP 1; kill -9 1; {python(attempts)}; unshare -U true")
        assert result.stdout.split() == ["38", "38", "13", "38"] and "unshare failed" in result.stderr


def test_no_local_process_outlives_its_command_its_sandbox_or_the_trainer(local):
    marker = uuid.uuid4().hex
    daemon = f"setsid bash -c 'exec -a {marker} sleep 60' &"
    with local().create() as sandbox, ThreadPoolExecutor() as threads:
        assert sandbox.run(f"{daemon} sleep 0.1").stopped is None and not running(marker)
        command = threads.submit(sandbox.run, f"{daemon} sleep 60", seconds=90)
        eventually(lambda: running(marker))
        sandbox.kill()
        eventually(lambda: not running(marker))
        assert "killed" in str(command.exception())
    script = "import sys, megak3.sandbox as s; assert 'torch' not in sys.modules\n"
    script += f"s.Bubblewrap().create().run({daemon + ' sleep 60'!r}, seconds=90)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1]) as trainer:
        eventually(lambda: running(marker))
        trainer.kill()
    eventually(lambda: not running(marker))


def test_packages_and_folders_are_there_only_if_asked_for(local, tmp_path):
    (data := tmp_path / "data").mkdir(mode=0o755)
    (data / "a").write_text("shown")
    command = f"{python('import pytest')} && echo found; cat {data}/a; touch {data}/b"
    assert local().create().run(command).stdout == ""
    result = Bubblewrap(python=sys.executable, read_only=[data]).create().run(command)
    assert result.stdout == "found\nshown" and os.listdir(data) == ["a"]


def test_a_damaged_or_too_large_local_snapshot_is_refused(local, tmp_path):
    (sandbox := local().create()).write("a", "text")
    snapshot = sandbox.snapshot(tmp_path)
    with pytest.raises(SandboxError, match="limit on disk"):
        local(disk=MB).restore(snapshot, tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(b"text", b"test"))
    with pytest.raises(SandboxError, match="damaged"):
        local().restore(snapshot, tmp_path)


def test_without_a_working_bwrap_nothing_runs(local, tmp_path, monkeypatch):
    for settings, message in (
        ({"python": "/none"}, "python='/none'"),
        ({"read_only": ["/"]}, "cannot show /,"),
    ):
        with pytest.raises(ConfigError, match=message):
            Bubblewrap(**settings).check()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"no bwrap.*install bubblewrap"):
        local(seconds=1.5).create()
    (tmp_path / "bwrap").symlink_to("/bin/false")
    with pytest.raises(ConfigError, match=r"does not work here.*E2B"):
        local(seconds=1.5).create()


def test_e2b_goes_only_to_its_url_and_leaves_nothing_there(server, monkeypatch):
    for name in "E2B_API_URL", "E2B_SANDBOX_URL":
        monkeypatch.setenv(name, f"{server.backend().url}/elsewhere")
    monkeypatch.setenv("E2B_DEBUG", "true")
    server.backend().check()
    asked = server.requests[0][2]
    assert (asked["allow_internet_access"], asked["autoPause"], asked["timeout"]) == (False, False, 3600)
    assert not server.machines
    for changes, message in [
        ({"api_key": "e2b_111111"}, "invalid API key"),
        ({"api_key": None}, "E2B_API_KEY"),
        ({"template": "other"}, "template not found"),
    ]:
        with pytest.raises(ConfigError, match=message):
            server.backend(**changes).check()
    sandbox = server.backend().create()
    server.machines.clear()
    with pytest.raises(SandboxError, match="could not run a command"):
        sandbox.run("true")


def test_settings_that_cannot_work_are_refused():
    for url in "", None, "localhost:8000":
        with pytest.raises(ConfigError, match="url="):
            E2B(url, "base")
    for limits in {"seconds": float("nan")}, {"memory": 512}, {"disk": 1e9}, {"processes": "8"}:
        with pytest.raises(ConfigError, match=f"{next(iter(limits))}="):
            Limits(**limits)
