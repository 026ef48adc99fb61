import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError
from pipeloom.simulator.costs.link_tests import measured_links
from pipeloom.simulator.formats.nccl_tests import parse_nccl_tests
from pipeloom.simulator.spec.device import load_device
from tests.nccl_outputs import SIZES, as_json, as_text, ring_us

KINDS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "message"]
LARGE = [2**25, 2**30, 2**34]


def parsed(text, name="out"):
    return parse_nccl_tests(text, name).tests


def links_of(text):
    return measured_links(parsed(text), load_device("h100"))


@pytest.mark.parametrize("write", [as_text, as_json])
@pytest.mark.parametrize("kind", KINDS)
def test_the_rate_and_latency_inside_a_node_are_recovered(write, kind):
    links = links_of(write(kind, hosts=1, gb_s=200, latency_us=20))
    ((test, _, _),) = links.figures
    assert test[:3] == (kind, 8, 1) and [sample.size_bytes for sample in test.samples] == SIZES
    assert links.constants["intra_node_gb_s"] == pytest.approx(200, rel=0.01)
    assert links.constants["intra_node_latency_us"] == pytest.approx(20, rel=0.01)
    assert not links.notes


@pytest.mark.parametrize(
    ("kind", "bus_gb_s", "port_gb_s", "latency_us"),
    [
        ("all_reduce", 200, 200 / 8, 10),
        ("all_to_all", 31, 24, 10),  # 24 of a GPU's 31 peers are on other nodes.
        ("message", 40, 40, 20),
    ],
)
def test_between_nodes_each_kind_loads_a_port_differently(kind, bus_gb_s, port_gb_s, latency_us):
    assert links_of(as_text(kind, hosts=4, gb_s=bus_gb_s, latency_us=20)).constants == {
        "inter_node_gbit_s": pytest.approx(8 * port_gb_s, rel=0.01),
        "inter_node_efficiency": 1,
        "inter_node_latency_us": pytest.approx(latency_us, rel=0.01),
    }


@pytest.mark.parametrize("named", [False, True])
def test_several_tests_in_one_file_are_kept_apart(named):
    text = "".join(as_text(kind, named=named) for kind in KINDS) + as_text(hosts=2, named=named)
    assert [test[:3] for test in parsed(text)] == [
        *((kind, 8, 1) for kind in KINDS),
        ("all_reduce", 16, 2),
    ]


def prefixed(prefix):
    return lambda text: re.sub(r"(?m)^", prefix, text)


def inside_rows(inserted):
    return lambda text: re.sub(r"( -1| 0(?= 9\.99))", lambda found: found[0] + inserted, text)


DEBUG = "node0:41:97 [0] NCCL INFO AllReduce: opCount 0 count 2 datatype 7\n"
FORMS = {
    "mpirun": lambda text: inside_rows("[1,0]<stdout>:")(prefixed("[1,0]<stdout>:")(text)),
    "mpirun with times": inside_rows("Tue Mar  4 10:11:12 2025[1,0]<stdout>:"),
    "Open MPI 5": prefixed("[prterun-node0-77@1,0]<stdout>: "),
    "srun": prefixed(" 0: "),
    "kubectl": prefixed("2025-03-04T10:11:12.123456789Z "),
    "debug": inside_rows(DEBUG + "3767c65d25c4:8:9 [1] NCCL INFO Connected all rings\n"),
    "debug with times": inside_rows("[2025-03-04 10:11:12] " + DEBUG),
    "debug under srun": lambda text: prefixed(" 0: ")(inside_rows(DEBUG)(text)),
    "timestamp column": lambda text: re.sub(
        r"(?m)(0\.01 (0|N/A))$", r"\1  2025-03-04 10:11:12", text
    ).replace("#wrong\n", "#wrong timestamp\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_launchers_and_debugging_add_changes_nothing(form):
    text = as_text("all_to_all", hosts=2) + as_text("all_reduce")
    assert FORMS[form](text) != text
    assert parse_nccl_tests(FORMS[form](text), "out") == (parsed(text), [])


def test_json_lists_one_device_for_each_process():
    assert parsed(as_json(hosts=2, per_process=8)) == parsed(as_json(hosts=2))


def test_split_groups_each_run_the_test_by_themselves():
    text = re.sub(r"Group  0(.*device  (\d))", r"Group  \2\1", as_text(hosts=4, named=True))
    assert parsed(text)[0][:3] == ("all_reduce", 4, 4)


def test_the_hosts_time_is_not_taken_for_the_links():
    text = re.sub(r"-1 \S+", "-1 5.00", as_text()).replace(" time ", " cputime ")
    for output in (text, as_json().replace('"time"', '"cpu_time"')):
        assert parsed(output)[0].samples[-1].us == pytest.approx(
            ring_us("all_reduce", 8, SIZES[-1], 200, 20), rel=1e-3
        )


def test_an_unchecked_all_to_all_is_told_by_its_command_or_file_name():
    text = as_text("all_to_all", hosts=2).replace(" 0 9.99", " N/A 9.99")
    (test,), (note,) = parse_nccl_tests(text, "out")
    assert test.kind == "all_gather" and "'alltoall' in the file's name" in note
    assert parsed(text, "alltoall.log")[0].kind == "all_to_all"
    assert parsed("+ srun ./alltoall_perf -c 0\n" + text)[0].kind == "all_to_all"


def test_large_sizes_alone_give_a_rate_and_no_latency():
    links = links_of(as_text("message", hosts=2, gb_s=45, sizes=LARGE[-1:]))
    assert links.constants == {
        "inter_node_gbit_s": pytest.approx(360, rel=0.01),
        "inter_node_efficiency": 1,
    }
    assert "no latency" in links.notes[0]


def test_small_sizes_alone_give_a_latency_and_no_rate():
    links = links_of(as_text("message", sizes=SIZES[:3]))
    assert links.constants == {"intra_node_latency_us": pytest.approx(20, rel=0.01)}
    assert "rate stays" in links.notes[0]


def test_a_rate_that_the_link_cannot_have_is_warned_of():
    summed_in_switch = as_text(gb_s=500, latency_us=0.01, sizes=LARGE)
    alone = links_of(summed_in_switch)
    assert "500 GB/s per GPU, above the 450 GB/s" in alone.notes[0]
    both = links_of(summed_in_switch + as_text("all_gather", gb_s=360, latency_us=5))
    assert both.constants["intra_node_gb_s"] == pytest.approx(360, rel=0.01)
    assert "above the 400 Gbit/s" in links_of(as_text("message", hosts=2, gb_s=90)).notes[0]


def test_a_short_test_is_not_extrapolated_far_past_what_it_measured():
    text = as_text(gb_s=440, latency_us=30, sizes=[8, 2**27])
    seen_gb_s = 1.75 * 2**27 / parsed(text)[0].samples[-1].us / 1e3
    assert links_of(text).constants["intra_node_gb_s"] == pytest.approx(1.05 * seen_gb_s)


def test_other_tests_and_cut_off_rows_are_left_out_with_a_note():
    broadcast = as_text("message").replace("sum -1", "none 0")
    tests, notes = parse_nccl_tests(broadcast + as_text() + "16 4 float sum -1 21", "out")
    assert tests == parsed(as_text())
    assert "cut off" in notes[0] and "test 1: no plan has the traffic of a broadcast" in notes[1]


def test_columns_go_by_the_header():
    """Old versions have no root, an error in place of #wrong, and no redop for a gather."""
    ranks = [line for line in as_text().splitlines() if "Rank" in line]
    header = "# size count type time algbw busbw error time algbw busbw error"
    rows = [f"{size} 1 float {size / 8} 8.0 7.0 0e+00 1 1 1 0e+00" for size in (1024, 4096)]
    (test,) = parsed("\n".join([*ranks, header, *rows]))
    assert test.kind == "all_gather" and [sample.us for sample in test.samples] == [128, 512]


def test_the_out_of_place_time_is_taken():
    first = parsed(as_text())[0].samples[0]
    assert first.us == pytest.approx(ring_us("all_reduce", 8, SIZES[0], 200, 20), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (as_text(wrong=3), "wrong values"),
        (as_json(wrong=3), "wrong values"),
        (as_text() + "# Out of bounds values : 2 FAILED", "wrong values"),
        ("hello", "found 0 timed sizes"),
        ("\n".join(line for line in as_text().splitlines() if "Rank" not in line), "'Rank' lines"),
        (as_text(hosts=2).replace("Rank  8", "Rank  0"), "MPI=1"),
        (as_text().replace("Rank  3", "..."), "7 of at least 8 GPUs"),
        (as_text() + "8 2 float sum -1 fast 1 1 0 1 1 1 0", "line 21: does not fit the header"),
        ('{"results": []}', "not nccl-tests output"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_trusted_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_nccl_tests(text, "out")


@given(st.data())
def test_a_damaged_output_is_fitted_or_refused(data):
    words = data.draw(st.sampled_from([as_text(), as_json()])).split(" ")
    places = st.sampled_from([index for index, word in enumerate(words) if word])
    damage = st.sampled_from(["", "nan", "0", "0,", "-1", "1e400", "null,", "[],", '"x",', "\n"])
    for place, word in data.draw(st.lists(st.tuples(places, damage), max_size=3)):
        words[place] = word
    with suppress(InputError):
        assert all(value > 0 for value in links_of(" ".join(words)).constants.values())
