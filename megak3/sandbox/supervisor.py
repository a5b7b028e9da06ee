"""Process 1 of a local sandbox. It unpacks the files, runs one command under the limits, and packs them.

It is run from its source, with the standard library alone, and imports little so as to start quickly.
On stdout it writes a line with the exit code, the reason for a stop and two lengths, the command's
stdout and stderr, and the archive. The host may use that archive if it exits with 0.
"""

import ctypes
import os
import resource
import select
import sys
import time

WORK = "/sandbox"
WRITABLE = (WORK, "/tmp", "/dev/shm")
PERIOD = 0.02  # seconds between two looks at the command's memory
KILLED, NOT_PACKED = 128 + 9, 3
_PR_SET_DUMPABLE, _SIGINT, _SIGKILL, _SIGPIPE, _SIGXFSZ = 4, 2, 9, 13, 25


def spawn(argv: list[str], streams: dict[int, int], limits: dict[int, int]) -> int:
    if pid := os.fork():
        return pid
    try:
        for target, source in streams.items():
            os.dup2(source, target)
        os.closerange(3, 1 << 30)
        for kind, most in limits.items():
            allowed = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if allowed < 0 else min(most, allowed),) * 2)
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(2, f"{argv[0]}: {error}\n".encode())
    finally:
        os._exit(127)


def exit_code(status: int) -> int:
    return code if (code := os.waitstatus_to_exitcode(status)) >= 0 else 128 - code


def finish(pid: int) -> int:
    return exit_code(os.waitpid(pid, 0)[1])


def exceeded(memory: int, processes: int, disk: int) -> str:
    """The limits on all processes together, of which the kernel knows only those on each."""
    used = tasks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            threads = os.listdir(f"/proc/{pid}/task") if pid != "1" else []
            for thread in threads[-1:]:  # the first may have ended, and then tells nothing
                with open(f"/proc/{pid}/task/{thread}/status", "rb") as lines:
                    used += sum(int(x.split()[1]) << 10 for x in lines if x.startswith((b"RssA", b"RssS")))
            tasks += len(threads)
        except OSError:  # it has just ended
            continue
    # An empty file takes no block, but it takes the kernel's memory.
    files = max(x.f_files - x.f_ffree for x in map(os.statvfs, WRITABLE))
    over = {"memory": used > memory, "processes": tasks > processes, "disk": files > disk // 4096}
    return next((name for name in over if over[name]), "")


def watch(pid: int, outputs: dict[int, bytearray], seconds: float, most: int, *sizes: int) -> tuple[int, str]:
    """Until the command ends or must be stopped. Then nothing else is left running."""
    waiting, ending, began = select.poll(), os.pidfd_open(pid), time.monotonic()
    for each in (*outputs, ending):
        waiting.register(each, select.POLLIN)
    waiting.register(2, 0)  # an error here means that the host is gone
    code, stopped, looked = None, "", began
    while code is None and not stopped:
        for ready, _ in waiting.poll(PERIOD * 1000):
            if ready == 2:
                os._exit(1)
            if ready in outputs:
                outputs[ready] += (data := os.read(ready, 1 << 16))
                if not data:
                    waiting.unregister(ready)
        while code is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = exit_code(ended[1]) if ended[0] == pid else None
        if sum(map(len, outputs.values())) > most:
            stopped = "output"
        elif code is None and (now := time.monotonic()) - looked >= PERIOD:
            stopped, looked = "time" if now - began > seconds else exceeded(*sizes), now
    end_all()
    for each, kept in outputs.items():
        os.set_blocking(each, False)  # its other end may be in flight on a socket
        with open(each, "rb", buffering=0) as rest:
            kept += rest.read() or b""
    stopped = stopped or ("output" if sum(map(len, outputs.values())) > most else exceeded(*sizes))
    return (KILLED if stopped or code is None else code), stopped


def end_all() -> None:
    try:
        os.kill(-1, _SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        return


def main(
    command: str, seconds: float, archive: int, memory: int, processes: int, most: int, disk: int
) -> int:
    if os.getpid() != 1:  # anywhere else, `end_all` would kill all of the user's processes
        raise SystemExit("this runs only as process 1 of a sandbox")
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # a host that runs out of memory keeps its trainer
    # The command has the same user. It may neither trace this process nor open its files, and a signal with
    # no handler does not reach process 1.
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    for number in _SIGINT, _SIGPIPE, _SIGXFSZ:
        libc.signal(number, None)
    (out, its_out), (err, its_err) = os.pipe(), os.pipe()
    failed = os.fstat(archive).st_size and finish(spawn(["tar", "-xpf", "-"], {0: archive}, {}))
    if failed == 2:  # such as one with too long a path
        os.write(its_err, b"[some files of earlier commands could not be kept]\n")
    elif failed:
        return 1
    os.close(archive)
    limits = {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_STACK: 8 << 20,
        resource.RLIMIT_NPROC: processes + 1,
        resource.RLIMIT_FSIZE: disk,
        resource.RLIMIT_NOFILE: 1024,
        resource.RLIMIT_CORE: 0,
    }
    with open(1, "wb", closefd=False) as report:
        pid = spawn(["bash", "-c", "--", command], {1: its_out, 2: its_err}, limits)
        os.close(its_out)
        os.close(its_err)
        outputs = {out: bytearray(), err: bytearray()}
        code, stopped = watch(pid, outputs, seconds, most, memory, processes, disk)
        stdout = outputs[out][:most]
        stderr = outputs[err][: most - len(stdout)]
        report.write(f"{code},{stopped},{len(stdout)},{len(stderr)}\n".encode() + stdout + stderr)
    if stopped == "disk":
        return NOT_PACKED
    quiet = {2: os.open("/dev/null", os.O_WRONLY)}
    finish(spawn(["chmod", "-R", "u+rX", WORK], quiet, {}))
    pack = ["tar", "--create", "--sparse", "--format=posix", "--file=-", f"--directory={WORK}", "."]
    failed = finish(spawn(pack, quiet, {resource.RLIMIT_FSIZE: 2 * disk + most + (1 << 20)}))
    return NOT_PACKED if failed in (1, 2, 128 + _SIGXFSZ) else failed


if __name__ == "__main__":
    os._exit(main(sys.argv[1], float(sys.argv[2]), *map(int, sys.argv[3:])))
