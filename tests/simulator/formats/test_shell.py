import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.formats.shell import read_script, unknown_in


def last_command(script):
    return read_script(script, {}).commands[-1]


@pytest.mark.parametrize(
    "script",
    [
        "run a \\\n  b # c\n",
        "A=1; export B='2'\nrun $A ${B} \"$A$B\" '$A' \\$B x#y",
        "A=(\n  a # it's first\n  'b c'\n)\nA+=(d)\nrun ${A[@]}",
        'A="x \\\n y"\nA="$A z"\nA+=" w"\nrun $A',
        "A=${UNSET:-4}; B=${A:-9}; C=${UNSET:-${A}}\nrun $A $B $C",
        "A=8; B=3\nrun $(($A * $B)) $(( (A + 1) / B - A % 5 ))",
        'A=1 && run "Et*3|(tt|)*2L" Et\\|tL',
    ],
)
def test_words_are_what_bash_makes_of_them(script):
    show = 'set -f; run() { echo run "$@"; }\n'
    bash = subprocess.run(["bash", "-c", show + script], capture_output=True, text=True, check=True)
    assert last_command(script) == bash.stdout.split()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("run $TP", "$TP"),
        ("TP=$(nproc)\nrun $TP", "$(nproc)"),
        ("run $((2 * $1))", "$1"),
        ("run $((1 / 0))", "$((1/0))"),
        ("TP=1\nif [ $BIG ]; then TP=8; fi\nrun $TP", "$TP"),
        ("case $1 in\n big) TP=8;;\nesac\nrun $TP", "$TP"),
    ],
)
def test_what_only_a_run_would_tell_is_marked(script, cause):
    assert unknown_in(last_command(script)[1]) == cause


def test_a_branch_that_appends_leaves_the_earlier_words_certain():
    words = last_command('A="--x"\nif true; then A="$A --y"; fi\nB=2\nrun $A $B')
    assert [unknown_in(word) for word in words] == [None, None, "$A", None]


@pytest.mark.parametrize("script", ["A=xx\n" + "A=$A$A\n" * 64, "a " * 200_000])
def test_a_script_that_is_or_grows_too_long_is_refused(script):
    with pytest.raises(LimitError):
        read_script(script, {})


PIECES = [*"A1 \n\\\"'`#()${}=;|*/", "$((", "))", "A=", "A=(", "A+=", "${A:-", "$A", "if ", "fi"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_is_read_or_refused(script):
    try:
        commands = read_script(script, {}).commands
    except InputError as error:
        assert "never closed" in str(error)
    else:
        assert not any(" " in word for words in commands for word in words)
