"""What a job accepted and rejected, as counts and as examples to read."""

import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent

from megak3.data.agreement import warn
from megak3.data.preview import printable
from megak3.rephrasing.store import Store, read

_EXAMPLES = 3  # of each reason
_SHOWN = 3000  # characters of a text


@dataclass
class Report:
    path: Path
    accepted: int = 0
    given_up: Counter[str] = field(default_factory=Counter)
    """Versions, by the reason for their last rejection."""
    replies: Counter[str] = field(default_factory=Counter)
    """All rejections, with those that a later attempt made good."""


def write_report(store: Store, shards: int) -> Report:
    report, examples = Report(store.state / "report.txt"), dict[str, list[str]]()
    for shard in range(shards):
        if not store.file("tally", shard).exists():
            continue
        tally = next(read(store.file("tally", shard)))
        if tally["accepted"] and not store.texts(shard).exists():
            warn(f"{store.texts(shard)} was written, but is gone; only a new --out makes it again")
        report.accepted += tally["accepted"]
        report.given_up.update(tally["given_up"])
        report.replies.update(tally["replies"])
        if any(len(examples.get(reason, ())) < _EXAMPLES for reason in tally["replies"]):
            for x in read(store.file("rejected", shard)):
                if len(shown := examples.setdefault(x["reason"], [])) < _EXAMPLES:
                    place = f"{x['source']}, document {x['document']}, chunk {x['chunk']}, as {x['style']}"
                    texts = [indent(x[key][:_SHOWN], "    ") for key in ("original", "reply")]
                    shown.append(f"{place}: {x['detail']}\n  Source:\n{texts[0]}\n  Reply:\n{texts[1]}\n")
    lines = [f"{report.accepted:,} version(s) accepted, {report.given_up.total():,} given up.\n"]
    for reason, count in report.replies.most_common():
        lines += [f"== {reason}: {count:,} replies, {report.given_up[reason]:,} versions given up\n"]
        lines += examples[reason]
    partial = store.state / f".report-{uuid.uuid4().hex}"  # several nodes may write at once
    partial.write_text(printable("\n".join(lines), keep="\n\t"), "utf-8")
    partial.replace(report.path)
    return report
