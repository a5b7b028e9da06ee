"""Says what each step and rule removed, as plain text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from megak3.curation.matching import DEPTH

_EXAMPLES = 5
_STEPS = ("input", "structure", "quality", "decontamination", "classifier", "deduplication")
_WAYS_OUT = {
    "input": "check --field and --format",
    "structure": "if they are sound, pass --skip-rules {rule}",
    "quality": "if they are sound, pass --skip-rules {rule}, or choose other --rules",
    "decontamination": "check that --evals.files is not the corpus, or narrow it with --evals.fields",
    "classifier": "check --classifier.label and --classifier.threshold",
    "deduplication": "if they are distinct, raise --similarity",
}


class Summary:
    """Of one shard, or of all. Rules are keyed as `step rule`."""

    def __init__(self) -> None:
        self.kept: Counter[str] = Counter()
        self.documents: Counter[str] = Counter()
        self.characters: Counter[str] = Counter()
        self.items: Counter[str] = Counter()
        self.examples: dict[str, list[dict[str, Any]]] = {}

    def add(self, note: dict[str, Any]) -> None:
        key = f"{note['step']} {note['rule']}"
        self.documents[key] += 1
        self.characters[key] += note["characters"]
        if "item" in note:
            self.items[_place(note["item"])] += 1
        if self.documents[key] <= _EXAMPLES:
            self.examples.setdefault(key, []).append(note)

    def merge(self, other: dict[str, Any]) -> None:
        for name in ("kept", "documents", "characters", "items"):
            getattr(self, name).update(other[name])
        for key, notes in other["examples"].items():
            self.examples[key] = (self.examples.get(key, []) + notes)[:_EXAMPLES]

    @property
    def read(self) -> int:
        return self.kept["train"] + self.kept["valid"] + self.documents.total()

    def table(self, tried: Sequence[str]) -> list[str]:
        """A row for each rule that was tried, also if it removed nothing."""
        keys = sorted(
            dict.fromkeys([*tried, *sorted(self.documents)]), key=lambda x: _STEPS.index(x.split()[0])
        )
        size = self.kept["characters"] + self.characters.total()
        rows = [("read", "", self.read, size)]
        rows += [(key.split()[0], key.split()[1], self.documents[key], self.characters[key]) for key in keys]
        rows.append(("kept", "", self.read - self.documents.total(), self.kept["characters"]))
        return [f"{'Step':<16}{'Rule':<18}{'Documents':>13}{'Share':>8}{'Characters':>18}{'Share':>8}"] + [
            f"{step:<16}{rule:<18}{count:>13,}{count / max(1, self.read):>8.1%}"
            f"{characters:>18,}{characters / max(1, size):>8.1%}"
            for step, rule, count, characters in rows
        ]

    def heavy_steps(self) -> list[str]:
        """Those that removed most of what reached them, in documents or in characters."""
        left, size, said = self.read, self.kept["characters"] + self.characters.total(), []
        for step in _STEPS:
            keys = [key for key in self.documents if key.startswith(step)]
            count, characters = (sum(x[key] for key in keys) for x in (self.documents, self.characters))
            if count > left / 2 or characters > size / 2:
                rule = max(keys, key=(self.documents if count > left / 2 else self.characters).__getitem__)
                rule = rule.split()[1]
                advice = "check that no source is there twice" if rule == "exact-copy" else _WAYS_OUT[step]
                said.append(
                    f"the {step} step removed {count:,} of the {left:,} document(s) that reached it, and "
                    f"{characters / max(1, size):.0%} of their text, chiefly as {rule}; "
                    + advice.format(rule=rule)
                )
            left, size = left - count, size - characters
        return said

    def remarks(self, valid_fraction: float) -> list[str]:
        said, valid = [], self.kept["valid"]
        if count := self.documents["input damaged"]:
            said.append(f"{count:,} damaged part(s) of files were skipped, with all the documents in them")
        if count := self.kept["reuses"]:
            said.append(
                f"{count:,} kept record(s) only have images that came before, with another text; "
                "--repeated-images remove drops them"
            )
        if count := self.kept["crowded"]:
            said.append(
                f"{count:,} kept document(s) share a template with many others, and were compared only with "
                f"the last {DEPTH} in each MinHash bucket; a near-copy among them may have been missed"
            )
        wanted = valid_fraction * (valid + self.kept["train"])
        if abs(valid - wanted) > max(1, 0.1 * wanted):
            said.append(
                f"validation has {valid:,} document(s), not {wanted:,.0f}, since similar ones stay together"
            )
        return said

    def details(self) -> list[str]:
        lines = []
        for key in sorted(self.examples, key=lambda x: (_STEPS.index(x.split()[0]), x)):
            notes = self.examples[key]
            lines += ["", f"{key.replace(' ', ', ')}: the first {len(notes)} of {self.documents[key]:,}"]
            for note in notes:
                if "number" not in note:  # a bad record, whose message names its place
                    lines.append(f"  {note['detail']}")
                    continue
                lines.append(f"  {_place(note)}" + (f": {note['detail']}" if note["detail"] else ""))
                lines += [f"    | {note['excerpt']}"] if note["excerpt"] else []
                if kept := note.get("kept"):
                    lines += [f"    kept: {_place(kept)}", f"    | {kept['excerpt']}"]
                if item := note.get("item"):
                    lines.append(f"    evaluation item: {_place(item)}")
        if self.items:
            lines += ["", "The evaluation records that removed the most documents"]
            lines += [f"  {place}: {count:,}" for place, count in self.items.most_common(_EXAMPLES)]
        return lines


def _place(note: dict[str, Any]) -> str:
    return f"{note['file']}, {note['unit']} {note['number']}"
