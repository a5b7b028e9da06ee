"""Signs of life, which tell long work from a hang. The watchdog reads them; nothing else depends on them."""

__all__ = ["advance"]

_count = 0


def advance() -> None:
    """Say that this process has finished a piece of work, such as a layer, a token or a chunk of a file.

    A feed or a reward function that may work for longer than `train --timeout` calls this as it goes.
    Any thread may call it. A loop that only waits, with no deadline, must not.
    """
    global _count
    _count += 1


def count() -> int:
    return _count
