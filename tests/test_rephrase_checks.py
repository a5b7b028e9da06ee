"""Chunks, the choice of styles, and the checks. All labels are a model's."""

import random
import unicodedata
from decimal import Decimal

import pytest

from megak3.rephrasing import check, formulas
from megak3.rephrasing.chunks import split
from megak3.rephrasing.numbers import numbers
from megak3.rephrasing.prompts import RULES, STYLES, VIEWPOINTS, choose
from tests.rewritings import measure

SOURCE = "The old harbour records mention {} near the end of the long winter voyage."
REPLY = "Late in that long winter voyage, say the harbour records, there was {} at sea."


def reason(source, reply, **options):
    return (fault := check(source, reply, **options)) and fault.reason


@pytest.mark.parametrize(
    "pair",
    """1,000 = 1000; 3.50 = 3.5; three = 3; .5 = 0.5; 1e3 = 1,000; $5m = 5 million dollars; 3rd = third
    1\u202f000 = 1{,}000; 5-10% = 5% to 10 percent; 1914–18 = 1914 to 1918; 5–9 = from 5 to 9; ½ = half
    twenty-first = 21st; 2,300,005 = two million three hundred thousand and five; half a million = 500,000
    two-thirds = 2/3; 4:00 = 4 o'clock; -5 = negative five; 9 - 5 = nine minus five; 10² = 10 squared
    2 ships = both ships; 1 ship = a ship; nobody = no one; COVID-19 = Covid 19; 3.11.7 = version 3.11.7
    fog.[12] = fog; 三百零五人 = 305人; 5万人 = 50,000人; 百分之二十 = 20%; 二〇〇八年 = 2008年; １２ = 12
    零下5度 = -5度; 5千米 = 5 km; 十分冷 = 很冷; Europe = Europeans; China = Chinese goods; Dr. Ito = Ito's
    NASA = Nasa; the World Health Organization = the WHO; rain. Storms came = rain. Gales came
    19 082 000 = 19,082,000; May 5 300 men = 300 men on May 5; Belgian = from Belgium; $a \\div b$ = $a/b$
    $5 and $10 = 5 and 10 dollars; $x \\cdot y$ = \\[ x \\times y \\]; 1 = 1 (1st)""".replace(
        "\n", ";"
    ).split(";"),
)
def test_another_spelling_is_the_same_fact(pair):
    first, second = pair.strip().split(" = ")
    assert check(SOURCE.format(first), REPLY.format(second)) is None
    assert check(SOURCE.format(second), REPLY.format(first)) is None


@pytest.mark.parametrize(
    ("kind", "pairs"),
    {
        "number": """-5|5; 5%|5; 5 million|5 billion; 1.5|15; 1,500|1.500; -$5|$5; 10²|102; 1e3|1e-3
        minus five|five; 3.11.7|3.11.8; 三百人|五百人; 5万人|5亿人; 温度-5度|温度5度; 1914–18|1914–19; H2O|H3O
        123456789012345678901234567890123|123456789012345678901234567890124; one percent|two percent
        5萬人|5億人; ٥٪|٥; ١٫٥|٥٫١
        3rd|fourth; millions|billions; a -5 chill|a 5 chill; in 1990 -5|in 1990 5""",
        "name": """Austria|Australia; Dr. Ito|Dr. Sato; J. Smith|J. Jones; NATO|OPEC; March|April; iPhone|iPad
        Henry VII|Henry VIII; fog. Curie saw it|fog. Bohr saw it; 《红楼梦》|《西游记》
        город Москва|город Казань""",
        "formula": "$a+b$|$a-b$; $x < y$|$x > y$; 2x + 3 = 7|2x + 7 = 3; $\\sqrt{a}$|$\\sqrt{b}$"
        r"; $\sin(x)$|$\cos(x)$; $A \cup B$|$A \cap B$; $\binom{n}{k}$|$\binom{k}{n}$; $a_i$|$a_j$"
        r"; $x \approx y$|$x \equiv y$; sin(x) = cos(y)|tan(x) = cos(y)"
        "; \n```\nif a:\n  b()\nc()\n```\n|\n```\nif a:\n  b()\n  c()\n```\n".replace("\n", "\v"),
    }.items(),
)
def test_a_near_miss_is_another_fact(kind, pairs):
    for pair in pairs.replace("\n", ";").split(";"):
        first, second = pair.strip(" ").replace("\v", "\n").split("|")
        assert reason(SOURCE.format(first), REPLY.format(second)) == f"altered {kind}", pair
        assert reason(SOURCE.format(second), REPLY.format(first)) == f"altered {kind}", pair
        assert check(SOURCE.format(first), REPLY.format(second), skip=(f"{kind}s",)) is None


def test_accents_count_the_same_however_they_are_encoded():
    source = "Le marché, très fréquenté l'été, a été créé près de la rivière où les élèves se réunissaient."
    reply = "Près de la rivière, lieu de réunion des élèves, fut créé un marché, en été très fréquenté."
    for one, other in (("NFD", "NFC"), ("NFC", "NFD")):
        assert reason(unicodedata.normalize(one, source), unicodedata.normalize(other, source)) == "copy"
        assert reason(unicodedata.normalize(one, source), unicodedata.normalize(other, reply)) is None


@pytest.mark.parametrize(("fact", "kind"), [("40 men", "number"), ("Cook", "name"), ("$a = b$", "formula")])
def test_a_fact_may_come_from_the_context_but_not_from_nowhere(fact, kind):
    assert reason(SOURCE.format(fact), REPLY.format("fog")) == f"dropped {kind}"
    assert reason(SOURCE.format("fog"), REPLY.format(fact)) == f"invented {kind}"
    assert check(SOURCE.format("fog"), REPLY.format(fact), context=f"We met {fact}.") is None
    assert reason(SOURCE.format(fact), REPLY.format("fog"), context=f"We met {fact}.") == f"dropped {kind}"


@pytest.mark.parametrize(
    ("added", "expected"),
    [("$x = 6$", "invented formula"), ("$y = 2$", "invented formula"), ("3x=6", None), ("$3x$", None)],
)
def test_a_part_of_a_term_backs_up_no_formula(added, expected):
    both = "$3x = 6$ and $y = 2z$"
    assert reason(SOURCE.format(both), REPLY.format(f"{both}, so {added}")) == expected


def test_a_formula_backs_up_itself_whatever_stands_beside_it():
    pieces = r"x 2 ab = + . , ( ) $ $$ \[ \] \le \quad {a} ² 000 \begin{align} \end{align} sin(x)"
    generator = random.Random(0)
    for _ in range(3000):
        text = "".join(generator.choices([*pieces.split(), " ", " ", "="], k=12))
        assert not formulas.unbacked(text, text), text


def test_numbers_in_words_are_read_as_they_were_spelled():
    small = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    small = ["", *small.split(), "seventeen", "eighteen", "nineteen"]
    tens = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]

    def spell(n):
        for size, word in ((10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred")):
            if n >= size:
                return f"{spell(n // size)} {word} {spell(n % size)}".strip()
        return small[n] if n < 20 else f"{tens[n // 10]}-{small[n % 10]}".strip("-")

    generator = random.Random(0)
    for n in (generator.randrange(1, 10 ** generator.randint(1, 11)) for _ in range(500)):
        assert [x.readings for x in numbers(spell(n))] == [{(Decimal(n), False)}], spell(n)


def test_replies_that_are_no_rewriting():
    source, good = SOURCE.format("fog") + " Sailors stayed ashore until spring.", REPLY.format("fog")
    before = (
        "Every autumn the fleet was hauled out and tarred, and the nets were hung up in the lofts to dry."
    )
    for expected, reply in [
        (None, good),
        (None, f"Step 1: read the log.\n\n(2) Look closely.\n3) {good}"),
        (None, f"Okay, class.\n### Step 1\n{good}"),
        ("copy", source.upper()),
        ("copy", f"{source} So it was."),
        ("refusal", "I'm sorry, but I can't help with that."),
        ("preamble", f"Sure! {good}"),
        ("preamble", f"Here is the rewritten passage:\n\n{good}"),
        ("preamble", f"{good}\n\nLet me know if you need more."),
        ("leaked prompt", f"{good} Keep every fact, name and number, and add none."),
        ("leaked prompt", f"<revised>{good}"),
        ("leaked prompt", f"<text>\n{good}\n</text>"),
        ("leaked prompt", f"{good} Your rewriting is fine."),
        ("leaked prompt", f"The text:\n{good}"),
        ("repetition", good + " and the fog came" * 6),
        ("repetition", f"{before} {good}"),
        ("garbled", f"{good}\ud83d"),
        ("garbled", f"{good}<|im_end|>"),
        ("too short", "Fog came."),
        ("too short", ""),
        ("too long", good + "".join(f" {x}{y}" for x in "abcdefghijklmnop" for y in "abcdefghijk")),
        (
            "invented content",
            f"{good} Sailors sang merry songs, mended boots, carved toys, traded gossip, brewed "
            "cider, smoked herring, wrote letters, played cards, painted doors.",
        ),
        ("dropped content", "Bread needs flour, water and salt, and rises best in a warm kitchen."),
    ]:
        assert reason(source, reply, context=before, instruction=RULES) == expected, reply
    more = "Merchants inland waited anxiously for salted fish, timber, rope and tar."
    assert check(f"{before} {source} {more}", f"{good} {before}", skip=("copy",)) == ("dropped content", more)
    quoted = 'She wrote "I am sorry" on the original text, and posted it.'
    assert check(quoted, 'On the original text went the words "I am sorry", and then she posted it.') is None


def test_precision_and_recall_on_seeded_rewritings():
    rejected, total = measure(150)
    assert rejected["faithful"] == 0 and rejected["invented"] == total["invented"] > 0
    # Those missed are lone names at the start of a sentence.
    assert rejected["altered"] + rejected["dropped"] >= 0.95 * (total["altered"] + total["dropped"])


@pytest.mark.parametrize("seed", range(20))
def test_chunks_add_up_and_end_with_sentences_outside_formulas(seed):
    generator = random.Random(seed)
    blocks = ["$a. B = c$", "$$x = 1.\nY = 2$$", "\\[ p! Q \\]", "```\nA. B\n\n" + "c = 1\n" * 40 + "```"]
    sentences = ["Dr. Ito paid 3.5 yen. ", "Was it J. Smith? ", "天气很冷，大家都回家了。", "It rained.\n\n"]
    sentences += [f"Take {x} now. " for x in blocks[:3]] + [f"\n{blocks[3]}\n"]
    text, size = "".join(generator.choices(sentences, k=200)), generator.randrange(100, 800)
    chunks = split(text, size)
    assert "".join(chunks) == text
    assert all(len(x) <= size or x == blocks[3] for x in chunks)
    assert all(sum(x.count(block) for x in chunks) == text.count(block) for block in blocks)
    assert all(
        x.rstrip().endswith(("yen.", "?", "。", "rained.", "now.", "```")) for x in chunks if x.strip()
    )


@pytest.mark.parametrize("text", ["字" * 999, "7" * 999, "word " * 200, "$" * 999, "```\n" + "x\n" * 500])
def test_a_text_without_sentences_is_still_cut(text):
    assert "".join(chunks := split(text, 100)) == text and max(map(len, chunks)) <= 100


@pytest.mark.parametrize("kind", STYLES)
def test_versions_use_every_style_and_pair_before_one_comes_again(kind):
    styles, views = STYLES[kind], VIEWPOINTS[kind]
    chosen = [choose(styles, views, "a", n) for n in range(len(styles) * len(views))]
    assert len(set(chosen)) == len(chosen) and {x for x, _ in chosen[: len(styles)]} == set(styles)
    assert len({choose(styles, views, str(seed), 0) for seed in range(300)}) == len(chosen)
