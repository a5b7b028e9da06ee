"""Random numbers for a user's layers, such as dropout's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count

import torch

from megak3.data.order import draw
from megak3.parallel import Mesh


def seeded(mesh: Mesh, *key: int) -> Callable[[], AbstractContextManager[None]]:
    """For `within`: in each stretch between two pauses, PyTorch's generators follow the key and the tokens.

    So recomputation and a resumed run draw the same again, whatever runs during the pauses.
    """
    stretches = count()

    @contextmanager
    def stretch() -> Iterator[None]:
        with forked_generators(mesh.device):
            torch.manual_seed(draw(*key, mesh.stage.index, next(stretches)))
            yield

    return stretch


def forked_generators(device: torch.device) -> AbstractContextManager[object]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
