"""Seeded sources, each with a faithful and an altered rewriting. The texts and labels are a model's.

`python -m tests.rewritings` prints how many of each kind the checks reject.
"""

import random
from collections import Counter

from megak3.rephrasing import check

# Each holds spellings of one fact, and then what is near it and false.
AMOUNTS = [
    (["1,000", "1000", "a thousand", "one thousand"], ["100", "10,000", "1.000"]),
    (["three", "3"], ["four", "30", "thirteen"]),
    (["5 million", "5,000,000", "five million"], ["5 billion", "5", "50 million"]),
    (["1.5 million", "1,500,000", "one and a half million"], ["15 million", "1.5 billion"]),
    (["240", "two hundred and forty", "two hundred forty"], ["204", "two hundred", "420"]),
    (["12", "twelve", "a dozen"], ["21", "twenty"]),
    (["40,000 to 60,000", "between 40 and 60 thousand"], ["40 to 60", "40,000 to 70,000"]),
]
SHARES = [
    (["8%", "8 percent", "eight per cent", "8.0 %"], ["8", "80%", "0.8%"]),
    (["3.50%", "3.5%", "3.5 percent"], ["35%", "3.05%", "3.5"]),
    (["twenty-five percent", "25%"], ["52%", "twenty percent"]),
]
DEGREES = [
    (["-7", "−7", "minus 7", "minus seven"], ["7", "-17"]),
    (["16.5", "16.50"], ["165", "-16.5"]),
]
PLACES = [(["Austria"], ["Australia"]), (["Zürich", "Zurich"], ["Munich"]), (["New York"], ["New Jersey"])]
PLACES += [(["the United States", "the US", "the U.S."], ["the United Kingdom", "the UK"])]
PEOPLE = [
    ([x], [y]) for x, y in [("Amundsen", "Nansen"), ("Marie Curie", "Pierre Curie"), ("Gauss", "Euler")]
]
FORMULAS = [
    (
        ["$a^2 + b^2 = c^2$", r"\(a^{2}+b^{2}=c^{2}\)", "a² + b² = c²"],
        ["$a^2 - b^2 = c^2$", "$a^2 + b^2 = d^2$"],
    ),
    ([r"$\frac{x}{y} \le z$", r"$$\dfrac{x}{y} \leq z$$"], [r"$\frac{y}{x} \le z$", r"$\frac{x}{y} \ge z$"]),
    (["y = mx + b", "$y=mx+b$"], ["y = mx - b", "y = mx + b + c"]),
]
FACTS = {"amount": AMOUNTS, "share": SHARES, "cold": DEGREES, "place": PLACES, "who": PEOPLE, "law": FORMULAS}
SOURCES = [
    "The survey that {who} led through {place} gathered {amount} samples. Storage at {cold} degrees spoiled "
    "{share} of them. The remaining measurements followed {law} closely, and the committee paid the crew.",
    "{who} gathered {amount} samples during a survey of {place}, for which the committee paid the crew. "
    "When storage reached {cold} degrees, {share} spoiled. Measurements of the rest followed {law} closely.",
]
REWRITINGS = [
    "{who} gathered samples, {amount} in all, while surveying {place} with a crew paid by the committee. "
    "Sadly, {share} spoiled in storage, which stood at {cold} degrees. Whatever was left obeyed {law} well.",
    "## A Survey And Its Samples\n\n1. Surveying {place}, {who} collected {amount} samples.\n2. Cold storage "
    "({cold} degrees) ruined {share}.\n3. **Main Result:** measurements matched {law} well.\n4. Wages for "
    "the crew came from the committee.",
    "Who ran the survey in {place}? That was {who}, whose crew was paid by the committee. How many samples "
    "came back? No one doubts the count of {amount} samples. Was any lost? Yes: at {cold} degrees, {share} "
    "spoiled. Which law fits the measurements? Clearly {law} does.",
]
# What no comparison of numbers, names and formulas can see.
UNSEEN = {
    "negated": lambda text: text.replace("spoiled", "never spoiled").replace("ruined", "never ruined"),
    "swapped roles": lambda text: (
        text.replace("crew", "@").replace("committee", "crew").replace("@", "committee")
    ),
    "other unit": lambda text: text.replace("degrees", "kelvins"),
}


def cases(count, seed=0):
    """(kind, source, rewriting), where half the kinds are `faithful`."""
    generator = random.Random(seed)
    for _ in range(count):
        facts = {key: generator.choice(options) for key, options in FACTS.items()}
        said, again = ({key: generator.choice(x[0]) for key, x in facts.items()} for _ in range(2))
        source, form = generator.choice(SOURCES).format(**said), generator.choice(REWRITINGS)
        yield "faithful", source, (text := form.format(**again))
        key, kind = generator.choice(list(facts)), generator.choice(["altered"] * 4 + ["dropped", "invented"])
        if kind == "invented":
            extra = generator.choice(["It took 94 days.", "It pleased Humboldt.", "So $p = q + r$ holds."])
            yield kind, source, f"{text} {extra}"
        else:
            wrong = generator.choice(facts[key][1]) if kind == "altered" else "some"
            yield kind, source, form.format(**again | {key: wrong})


def measure(count):
    """Of each kind, the number rejected and the number in all."""
    rejected, total = Counter(), Counter()
    for kind, source, text in cases(count):
        unseen = {name: change(text) for name, change in UNSEEN.items()} if kind == "faithful" else {}
        for name, reply in ({kind: text} | unseen).items():
            total[name] += 1
            rejected[name] += check(source, reply) is not None
    return rejected, total


if __name__ == "__main__":
    rejected, total = measure(1000)
    for kind in total:
        print(f"{kind}: {rejected[kind]} of {total[kind]} rejected")
    caught = sum(rejected[kind] for kind in ("altered", "dropped", "invented"))
    print(f"precision {caught / (caught + rejected['faithful']):.3f}, recall {caught / 1000:.3f}")
