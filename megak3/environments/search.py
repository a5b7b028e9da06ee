"""Answer a question of several hops from a local corpus, having read the evidence for each."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megak3.environments.bm25 import plain
from megak3.environments.graph import Concept, ConceptGraph
from megak3.errors import ConfigError
from megak3.posttrain import Environment, Prompt, ToolError, Trajectory
from megak3.posttrain.tools import ToolLike

RESULTS, SNIPPET, PART = 5, 100, 8000  # pages for a query; characters of each; characters of an opened one
_RULES = 'Open the page that proves each step. End your reply with one line, "Answer: " and the answer alone.'


@dataclass(frozen=True)
class Evidence:
    answer: str
    pages: Sequence[str]
    """The concepts on the way, each of which names the next."""


def search_prompts(graph: ConceptGraph, count: int, hops: int = 2, seed: int = 0) -> list[Prompt]:
    """Different questions, each along a path of `hops` relations that have one value."""
    if min(count, hops) < 1:
        raise ConfigError(f"count={count} and hops={hops} must be at least 1")
    chance, found = random.Random(seed), dict[str, Evidence]()
    starts = [concept for concept in graph.concepts if concept.relations]
    misses, patience = 0, 20 * (len(starts) + count) if starts else 0
    while len(found) < count and misses < patience:
        before = len(found)
        found |= _walk(graph, chance.choice(starts), hops, chance)
        misses = 0 if len(found) > before else misses + 1
    if len(found) < count:
        raise ConfigError(
            f"only {len(found)} questions of {hops} hops were found in the graph, not count={count}; "
            "lower count or hops, or give it more relations that have one value"
        )
    return [Prompt([{"role": "user", "content": f"{x}\n\n{_RULES}"}], found[x], "search") for x in found]


def _walk(graph: ConceptGraph, start: Concept, hops: int, chance: random.Random) -> dict[str, Evidence]:
    """A question with its evidence, or nothing at a dead end."""
    subject, names = start.name, [start.name]
    for _ in range(hops):
        concept, seen = graph.find(names[-1]), set(map(plain, names))
        relations = concept.relations if concept else {}
        ways = [(key, x[0]) for key, x in relations.items() if len(x) == 1 and plain(x[0]) not in seen]
        if not ways:
            return {}
        key, value = chance.choice(ways)
        subject, names = f"the {key} of {subject}", [*names, value]
    return {f"What is {subject}?": Evidence(names[-1], tuple(names[:-1]))}


class Search(Environment):
    """The reward is 1 for the right answer and no other, once every page on the way to it has been opened."""

    def __init__(self, prompt: Prompt, graph: ConceptGraph) -> None:
        super().__init__(prompt)
        if not (isinstance(prompt.answer, Evidence) and all(map(graph.find, prompt.answer.pages))):
            raise ConfigError("the Search environment needs prompts that search_prompts made from its graph")
        self.graph, self.index, self.opened = graph, graph.index, set[str]()

    def tools(self) -> Sequence[ToolLike]:
        return [self.search, self.open]

    def search(self, query: str) -> str:
        """Gives the titles of the pages that best match some keywords."""
        found = [self.graph.concepts[number] for number, _ in self.index.search(query, RESULTS)]
        return "\n".join(f"{x.name}: {' '.join(x.text[:SNIPPET].split())}" for x in found) or "Nothing found."

    def open(self, title: str, part: int = 1) -> str:
        """Gives a page. A long one has several parts."""
        if not (concept := self.graph.find(title)):
            raise ToolError("no page has that title; search for it")
        page = concept.page
        if not 1 <= part <= (parts := -(-len(page) // PART)):
            raise ToolError(f"part must be from 1 to {parts}")
        self.opened.add(plain(concept.name))
        return page[(part - 1) * PART : part * PART] + f"\n[part {part} of {parts}]" * (parts > 1)

    def reward(self, trajectory: Trajectory) -> float:
        evidence = self.prompt.answer
        given = re.findall(r"^[ *#]*answer[ *]*:(.*)", trajectory.reply.content, re.IGNORECASE | re.MULTILINE)
        right = list(map(_bare, given)) == [_bare(evidence.answer)]
        return float(right and self.opened.issuperset(map(plain, evidence.pages)))

    def pause(self, folder: Path) -> list[str]:
        return sorted(self.opened)

    def resume(self, state: Any, folder: Path) -> None:
        self.opened = set(state)


def _bare(answer: str) -> str:
    """With no Markdown, quotes or full stop around it."""
    return plain(answer).lstrip("*`\"' ").rstrip("*`\"'. ")
