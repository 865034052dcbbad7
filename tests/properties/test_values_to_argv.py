"""What was typed is what runs: from runs.toml or `--set`, through the stored plan, to a rank's words and variables."""

import json
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from support.examples import planned, recorded, seeded

from containerrun.plan.bind import Binding, Facts

COMMAND = "command = \"train ${x} --x=${x} 'a ${x}' last\"\n"
signs, wholes = st.sampled_from(["", "-"]), st.integers(0, 10**20).map(str)
digits = st.text("0123456789", min_size=1, max_size=20)
decimals = st.builds("{}{}.{}".format, signs, wholes, digits)
small = st.builds(
    "{}{}{}{}".format,
    signs,
    st.sampled_from(["1", "2.5", "3.00"]),
    st.sampled_from(["e-", "E-", "e-0"]),
    st.integers(1, 99),
)
integers = st.integers(-(10**20), 10**20)
numbers = decimals | small | integers.map(str)
PIECES = [
    *"$'\"\\`#~|&;*?% \t\n=-,:[]{}\u00e9\u2028",
    "007",
    "1e4",
    "3.10",
    "true",
    "inf",
    "0x1f",
    "1_0",
    "2026-01-01",
    "a",
]
texts = st.sampled_from(["+5", "0x1f", "1_0", "1e4", "[1,2]", "{a = 1}", "-0"]) | st.lists(
    st.sampled_from(PIECES), max_size=4
).map("".join)


def toml(text):
    return json.dumps(text.replace("${", "$${"))


def assert_arrives(word, in_the_file, *overrides, args=()):
    with tempfile.TemporaryDirectory() as folder:
        plan = planned(Path(folder), f"{COMMAND}params.x = {in_the_file}", *overrides, args=args)
        binding = Binding(recorded(plan).plan, plan.main_stage, Facts())
        scope = binding.scope(rank=0, local_rank=0, node_rank=0)
        assert binding.trainer_argv(scope, 0, 0) == ["train", word, f"--x={word}", f"a {word}", "last", *args]
        assert binding.environment(scope, 0)["CR_X"] == word


@seeded(30)
@given(numbers, st.sampled_from(["in the file", "1", "0.5", '"main"']))
def test_a_number_arrives_as_it_was_spelled(typed, replaced):
    assert_arrives(typed, *([typed] if replaced == "in the file" else [replaced, f"x={typed}"]))


@seeded(20)
@given(st.integers(1, 999), st.integers(0, 14), st.booleans(), st.booleans())
def test_a_count_arrives_as_plain_digits(leading, zeros, has_exponent, is_set):
    count = leading * 10**zeros
    typed = f"{leading}e{zeros}" if has_exponent else f"{count:_}"
    assert_arrives(str(count), *(["5", f"x={typed}"] if is_set else [typed]))


@seeded(30)
@given(texts, st.lists(texts, max_size=2))
def test_text_in_the_file_and_args_arrive_as_they_are(text, args):
    assert_arrives(text, toml(text), args=tuple(args))


@seeded(30)
@given(texts.filter(lambda text: "${" not in text and not text.lstrip().startswith(("'", '"'))))
def test_text_that_is_set_arrives_as_it_is_whatever_toml_would_make_of_it(text):
    assert_arrives(text, '"main"', f"x={text}")
