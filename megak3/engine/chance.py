"""Random numbers for a user's layers, such as dropout's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import torch

from megak3.data.order import draw
from megak3.parallel import Mesh


def seeded(mesh: Mesh, *key: int) -> Callable[[], AbstractContextManager[None]]:
    """For `within`: in each stretch between two pauses, PyTorch's generators follow the key and the rank.

    So recomputation and a resumed run draw the same again, whatever runs during the pauses.
    """
    # A recipe's own seed says which ranks draw alike, as they must to skip a layer together. PyTorch's
    # default seed has 64 random bits.
    stream = own if (own := torch.initial_seed()) < 2**32 else -1 - mesh.stage.index
    stretches = count()

    @contextmanager
    def stretch() -> Iterator[None]:
        with forked_generators(mesh.device):
            torch.manual_seed(draw(*key, stream, next(stretches)))
            yield

    return stretch


def forked_generators(device: torch.device) -> AbstractContextManager[object]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
