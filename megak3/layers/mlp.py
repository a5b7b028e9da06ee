"""The dense MLP, which also serves as the shared experts."""

from torch import Tensor

from megak3.kernels.activation import Activation, glu
from megak3.kernels.linear import linear
from megak3.layers.base import Layer, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.scope import Scope
from megak3.parallel.collectives import all_gather, reduce_scatter


class DenseMLP(Layer):
    """The inner width is split by tp. `field` names the setting that `width` came from, for errors."""

    kind = "mlp"

    def __init__(self, width: int, activation: Activation, scope: Scope, field: str = "dense_width") -> None:
        super().__init__()
        self.activation, self.tp = activation, scope.mesh.tp
        scope.share(field, width, self.tp)
        self.gate_up = scope.matrix(("gate_proj", "up_proj"), (width, scope.hidden_size), split=self.tp)
        self.down = scope.matrix("down_proj", (scope.hidden_size, width), split=self.tp, dim=1)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = rebuildable(lambda x: all_gather(x, self.tp), x)
        inner = rebuildable(lambda hidden: glu(hidden, self.activation), linear(x, self.gate_up))
        return reduce_scatter(linear(inner, self.down), self.tp)
