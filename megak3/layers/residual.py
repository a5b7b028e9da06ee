"""Block Attention Residuals: each sublayer reads a learned mix of the earlier blocks' sums."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from megak3.kernels.attn_res import attn_res, attn_res_and_residual
from megak3.kernels.norm import rms_norm
from megak3.layers.base import Layer, Unit, rebuildable
from megak3.layers.batch import Batch
from megak3.layers.scope import Scope
from megak3.parallel.init import constant
from megak3.parallel.phase import Bypass, Chain, Graph, Phase


class Mix(Layer):
    """Mixes the sources and normalises the result. With no `site`, there is one source and only the norm."""

    def __init__(self, scope: Scope, norm: str, site: str | None) -> None:
        super().__init__()
        self.eps, self.site, hidden = scope.norm_eps, site, scope.hidden_size
        self.norm = scope.norm(norm, hidden)
        if site:
            self.query = scope.vector(f"{site}_proj.weight", (1, hidden), constant(0.0))
            self.key_norm = scope.norm(f"{site}_norm", hidden)

    def forward(self, sources: Sequence[Tensor]) -> Tensor:
        return self.under(self.norm, sources)

    def under(self, norm: Tensor, sources: Sequence[Tensor]) -> Tensor:
        """The mix, normalised with these weights."""
        return rebuildable(partial(self._mix, norm), *sources)

    def with_residual(self, *sources: Tensor) -> tuple[Tensor, ...]:
        """The last source, for a residual connection, and then the mix."""
        if not (self.site and self.runs(Mix)):
            return sources[-1], self(sources)
        vectors = self.query.view(-1), self.key_norm, self.norm
        return rebuildable(lambda *x: attn_res_and_residual(x, *vectors, self.eps), *sources)[::-1]

    def _mix(self, norm: Tensor, *sources: Tensor) -> Tensor:
        if self.site:
            return attn_res(sources, self.query.view(-1), self.key_norm, norm, self.eps)
        return rms_norm(sources[-1], norm, self.eps)


class Sublayer(Unit):
    """Adds one mixer's or feed-forward layer's output to the open block's sum, which `opens` starts anew."""

    def __init__(self, mix: Mix, body: Layer, *, opens: bool, closes: bool) -> None:
        super().__init__()
        self.mix, self.body, self.kind, self.opens, self.closes = mix, body, body.kind, opens, closes

    def forward(self, sources: Sequence[Tensor], batch: Batch) -> Tensor:
        open_sum, x = self._enter(*sources)
        return self._add(open_sum, self.body(x, batch))

    def phases(self, batch: Batch) -> list[Phase]:
        if (len(body := self.body.phases(batch)) == 1 and isinstance(body[0], Graph)) or not self.runs(
            Sublayer
        ):
            return super().phases(batch)
        return [Graph(self._enter), Bypass(Chain(body)), Graph(self._add)]

    def _enter(self, *sources: Tensor) -> tuple[Tensor, ...]:
        if self.opens or not isinstance(self.mix, Mix):
            return sources[-1], self.mix(sources)
        return self.mix.with_residual(*sources)

    def _add(self, open_sum: Tensor, y: Tensor) -> Tensor:
        return y if self.opens else open_sum + y
