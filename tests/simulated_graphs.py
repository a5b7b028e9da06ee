"""CUDA graphs on the CPU: a capture notes torch's operators and Triton's launches, and runs none of them."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from megak3.kernels.capture import Capture


class Graph:
    open = None

    def capture_begin(self, *_, **__):
        assert Graph.open is None
        Graph.open, self.calls = self, []

    def capture_end(self):
        Graph.open = None

    def note(self, function, args, kwargs, results=()):
        self.calls.append(
            (function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, results)))
        )

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for result, value in zip(results, tree_leaves(function(*args, **kwargs)), strict=False):
                result.copy_(value)


class Noting(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or "empty" in name or name in ("set_", "_unsafe_view"):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            Graph.open.note(op, args, kwargs)
            return kwargs.get("out", args[0] if args else None) if op._schema.returns else None
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        shapes = op(*meta_args, **meta_kwargs)
        if not isinstance(shapes, torch.Tensor | tuple | list):  # a question about a shape
            return shapes
        results = tree_map_only(
            torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), shapes
        )
        Graph.open.note(op, args, kwargs, tree_leaves(results))
        return results


def simulate(monkeypatch):
    launch, recording = InterpretedFunction.run, Capture.recording

    def run(*args, **kwargs):
        return Graph.open.note(launch, args, kwargs) if Graph.open else launch(*args, **kwargs)

    @contextmanager
    def noting(self):
        with recording(self), Noting():
            yield

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(Capture, "recording", noting)
    monkeypatch.setattr("megak3.kernels.capture._borrowed", lambda x: x)  # there is no pool to keep memory
    monkeypatch.setattr("megak3.engine.backprop.check_graphs", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for name in ("graph_pool_handle", "Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
