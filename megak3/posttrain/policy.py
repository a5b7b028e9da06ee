"""The objective of RL and of on-policy distillation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from megak3.errors import ConfigError
from megak3.layers import IGNORE, Batch
from megak3.layers.vocabulary import Head
from megak3.parallel.collectives import own_share

_LARGEST_GAP = 10.0  # of log π_ref − log π. One token beyond it would outweigh a whole batch


@dataclass(frozen=True)
class PolicyGradient:
    """Maximises ρ × advantage − penalty × (log ρ)² over all generated tokens, where ρ = π / π_old.

    A batch's documents are responses. Its extras are `old_log_prob`, `advantage` or `teacher_log_prob`,
    and for the metrics `reward` and `domain`.
    """

    ratios: tuple[float, float] = (0.5, 2.0)
    """A token whose ρ lies outside gives no policy gradient, whatever the sign of its advantage."""
    penalty: float = 0.01
    teacher_clip: float = 5.0
    """In distillation, a token's advantage is log π_teacher − log π, clipped to ± this."""
    domains: tuple[str, ...] = ()
    """Those whose rewards are also logged apart."""
    kl: float = field(default=0.0, kw_only=True)
    """The weight of KL(π ‖ π_ref), by Schulman's k3 estimate, from the extra `reference_log_prob`."""
    logs_mismatch: bool = field(default=False, kw_only=True)
    """Add the term `mismatch`, the mean of |log ρ|."""

    def __post_init__(self) -> None:
        if not 0 < self.ratios[0] <= 1 <= self.ratios[1]:
            raise ConfigError(f"ratios={self.ratios} must be positive, and lie on both sides of 1")
        if not (0 <= self.penalty < math.inf and self.teacher_clip > 0):
            raise ConfigError(
                f"penalty={self.penalty} must not be negative, "
                f"and teacher_clip={self.teacher_clip} must be positive"
            )
        if not 0 <= self.kl < math.inf:
            raise ConfigError(f"kl={self.kl} must be finite and not negative")

    @property
    def terms(self) -> Mapping[str, float]:
        logged = ["masked", "length", "reward", *(f"reward_{domain}" for domain in self.domains)]
        return {"loss": 1.0} | dict.fromkeys(logged, 0.0) | self._further

    def counts(self, batch: Batch) -> Sequence[float]:
        tokens, responses = (
            int((batch.targets != IGNORE).sum()),
            [int(x.sum()) for x in self._ends(batch.extras)],
        )
        return [tokens, tokens, responses[0], *responses, *[tokens] * len(self._further)]

    def sums(self, head: Head, sources: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        log_prob = head.log_probs(head(sources, batch), batch.targets)
        whole = len(log_prob) == len(batch.targets)
        extras = {name: x if whole else own_share(x, head.mesh.sequence) for name, x in batch.extras.items()}
        generated = (batch.targets if whole else own_share(batch.targets, head.mesh.sequence)) != IGNORE
        log_ratio = log_prob - extras["old_log_prob"].to(log_prob.dtype)
        if "teacher_log_prob" in extras:
            lead = extras["teacher_log_prob"] - log_prob.detach()
            advantage = lead.clamp(-self.teacher_clip, self.teacher_clip)
        else:
            advantage = extras["advantage"]
        inside = (math.log(self.ratios[0]) <= log_ratio) & (log_ratio <= math.log(self.ratios[1]))
        gain = log_ratio.where(inside, 0).exp() * advantage * inside - self.penalty * log_ratio.square()
        rewards = [extras["reward"].where(ends, 0).sum() for ends in self._ends(extras)]
        sums = [-gain.where(generated, 0).sum(), (generated & ~inside).sum(), generated.sum(), *rewards]
        if self.logs_mismatch:
            sums.append(log_ratio.detach().abs().where(generated, 0).sum())
        if self.kl:
            gap = (extras["reference_log_prob"] - log_prob).where(generated, 0).clamp(max=_LARGEST_GAP)
            sums.append((gap.expm1() - gap).sum())
        return [x.double() for x in sums]

    @property
    def _further(self) -> dict[str, float]:
        return ({"mismatch": 0.0} if self.logs_mismatch else {}) | ({"kl": self.kl} if self.kl else {})

    def _ends(self, extras: Mapping[str, Tensor]) -> list[Tensor]:
        """Where responses end: all of them, and then each domain's. `domain` is −1 everywhere else."""
        domain = extras["domain"]
        return [domain >= 0, *(domain == index for index in range(len(self.domains)))]
