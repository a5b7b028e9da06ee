"""What a step's episodes came to, over all model copies: metrics, and the reasons for failures."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from megak3.errors import TrainingError
from megak3.parallel import Mesh
from megak3.posttrain.environment import Trajectory
from megak3.posttrain.episode import Group
from megak3.posttrain.exchange import from_all
from megak3.posttrain.problems import quoted

logger = logging.getLogger("megak3")

_SHARES = {"cut_off": "episodes", "failed": "episodes", "turns": "episodes", "entropy": "sampled"}
_SHARES |= {"tool_calls": "episodes", "tool_errors": "tool_calls", "cache_hits": "given"}


def tally(
    groups: Sequence[Group], counts: Mapping[str, float], mesh: Mesh, *, strict: bool
) -> dict[str, float]:
    """Sums, of these groups and `counts` and of the other copies'. With `strict`, `all_failed` raises."""
    own: dict[str, float] = Counter(counts)  # type: ignore[assignment]
    example = ""
    for group in groups:
        own["signal"] += any(group.advantages())
        for x in group.episodes:
            log_probs = [p for segment in x.segments for _, turn in segment.turns for p in turn]
            facts = {"episodes": 1, "cut_off": x.ending in ("length", "turns"), "failed": x.ending == "error"}
            facts |= {"turns": x.turns, "tool_calls": x.calls, "tool_errors": x.tool_errors}
            facts |= {"left_out": x.reward is None}
            for name, value in (facts | {"sampled": len(log_probs), "entropy": -sum(log_probs)}).items():
                own[name] += value
            if x.error and not example:
                prompt = group.rules.prompt
                reply = Trajectory(prompt, x.messages).reply.content[:60]
                example = f"{x.error}, for the prompt {quoted(prompt)} and the reply {reply!r}"
    everyone = from_all([own, example], mesh.dp, mesh.device)
    names = sorted({name for theirs, _ in everyone for name in theirs})
    sums = {name: sum(theirs.get(name, 0) for theirs, _ in everyone) for name in names}
    example = next((text for _, text in everyone if text), "")
    if strict and all_failed(sums):
        raise TrainingError(f"every episode that was not cut off has failed. One of them: {example}")
    if example and mesh.rank == 0:
        counted = sums["failed"], sums["episodes"], sums["left_out"]
        logger.warning("%d of %d episodes failed, and %d are left out. One: %s", *counted, example)
    return sums


def all_failed(sums: Mapping[str, float]) -> bool:
    return 0 < sums["failed"] == sums["episodes"] - sums["cut_off"]


def shares(sums: Mapping[str, float]) -> dict[str, float]:
    found = {name: sums.get(name, 0) / sums[of] for name, of in _SHARES.items() if sums.get(of)}
    if not sums["tool_calls"] and found["turns"] <= 1:
        del found["tool_calls"], found["turns"]
    return found
