import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.formats import shell, shell_syntax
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
        'A=1; B=2; C=3\nrun $A$B/$C a\\\nb "$A $B" $((${A}0 + 1)) é$A',
        'run ${UNSET:-a b "c"} "${UNSET:-<path>}" "a\n  b"',
        "declare -x A=1\nfor ((i = 0; i < 2; i++)); do :; done </dev/null\nrun $A",
        "case x in a|b) ;; c | d) ;; esac; (( 1 > 2 )) || A=1; { B=2; }; run $A $B",
        ': ${A:=4} "${B=5}"; C=; : ${C=6} ${D:=$A}\nrun $A $B x$C $D ${A:+y} ${C:+z} ${A:?no}',
        'A=1; [ $A = 2 ] && A=3; [ "$A" -lt 2 ] && B=4 || B=5; test -z "$A" || C=6\nrun $A $B $C',
        "S=70B\nif [[ $S == 8B ]]; then A=1\nelif [[ $S == 7* && ! -z $S ]]; then A=2\n"
        "else A=3; fi\nif [ $A -ge 3 -o $A != 2 ]; then B=4; else B=5; fi; run $A $B",
        'S=b; case "$S" in a) A=1;; "x"|b) A=2;; *) A=3;; esac; case 9 in a) B=1;; *) B=2;; esac\n'
        "run $A $B",
        "ON=true; A=1; if $ON; then A=2; fi; if ! $ON; then A=3; fi; (A=4); run $A",
        "A=8; if (( A > 4 && A % 2 == 0 )); then ((A += 2)); fi; let B=A*2; run $A $B $((2**A))",
        "A=6; run $(expr $A \\* 2) `expr $A + 1` $((-7 / 2))",
        "f() { A=$1; return; A=9; }\ng() { A=8; }\nf 3; run $A",
        'A=; for n in 1 2 3; do A="$A x$n"; done; run $A',
        '[ -z "$A" ] && A=4; if [ -z "${B:-}" ]; then B=5; fi; run $A $B',
        "A=(x y z); N=Big; declare -A T=([Big]=7); run ${A[1]} ${N,,} ${T[$N]}",
        "run 1; exit; run 2",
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
        ("TP=1\n[ -d /data ] && TP=2\nrun $TP", "$TP"),
        ("TP=1\nwhile [ $# -gt 0 ]; do TP=$2; shift; done\nrun $TP", "$2"),
        ("run ${SP:+--sequence-parallel}", "$SP"),
        ("case $1 in\n big) TP=8;;\nesac\nrun $TP", "$TP"),
    ],
)
def test_what_only_a_run_would_tell_is_marked(script, cause):
    assert unknown_in(last_command(script)[1]) == cause


def test_a_branch_that_appends_leaves_the_earlier_words_certain():
    words = last_command('A="--x"\nif [ "$1" ]; then A="$A --y"; fi\nB=2\nrun $A $B')
    assert [unknown_in(word) for word in words] == [None, None, "$A", None]


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("A=xx\n" + "A=$A$A\n" * 64, "expands"),
        ("a " * 200_000, "longer"),
        ("run " + "${A:-" * 2000 + "}" * 2000, "nests"),
        ("f() { f; }; f", "calls nest"),
        ("a | " * 2000, "pipes"),
    ],
    ids=lambda value: value[:8],
)
def test_a_script_past_a_limit_is_refused(script, limit):
    with pytest.raises(LimitError, match=limit):
        read_script(script, {})


def test_what_every_branch_agrees_on_is_certain():
    both = 'if [ "$1" ]; then A="--x 1 --y 2"; else A="--y 3 --x 1"; fi\nrun $A'
    assert [word for word in last_command(both) if not unknown_in(word)] == ["run", "--x", "1"]
    assert last_command('if [ "$1" ]; then A=1; else exit 1; fi\nrun $A') == ["run", "1"]


def test_a_check_for_a_blank_that_is_yet_to_be_filled_in_ends_nothing():
    assert last_command('DATA=\n[ -z "$DATA" ] && exit 1\nrun 1') == ["run", "1"]


def test_loops_stop_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(shell, "_MAX_CPU_S", 0.05)
    with pytest.raises(LimitError, match="to evaluate"):
        read_script("for a in 1 2 3; do " * 30 + ":" + "; done" * 30, {})


def test_parsing_stops_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(shell_syntax, "_MAX_PARSE_S", 0.01)
    with pytest.raises(LimitError, match="to parse"):
        read_script("A=(" * 80_000, {})


def test_deeply_nested_statements_are_read():
    assert last_command("a && " * 2000 + "{ " * 2000 + "run; " + "}; " * 2000) == ["run"]


@pytest.mark.parametrize("quote", "'\"")
def test_an_unclosed_quote_is_refused_with_its_line(quote):
    with pytest.raises(InputError, match=f"line 2: the quote {quote} is never closed"):
        read_script(f"A=1\nrun {quote}b\nc", {})


def test_the_parser_is_loaded_only_for_a_script():
    check = (
        "import sys, pipeloom.cli.main, pipeloom.simulator.formats.scenario_file;"
        "assert 'tree_sitter' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


PIECES = [*"A1 \n\\\"'`#()${}=;|*/", "$((", "))", "A=", "A=(", "A+=", "${A:-", "$A", "if ", "fi"]
PIECES += ["[ ", " ]", "[[ ", " ]]", "((", " && ", "then ", "case A in ", ";;", "esac", "for A in "]
PIECES += ["while ", "do ", "done", "f() ", "test ", "${A[", "${A:+", "-z ", "elif ", "else "]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_is_read_or_refused(script):
    try:
        commands = read_script(script, {}).commands
    except InputError as error:
        assert "never closed" in str(error)
    else:
        assert not any(" " in word for words in commands for word in words)
