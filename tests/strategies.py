"""Hypothesis strategies for feeding parsers."""

import copy

from hypothesis import strategies as st

json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 9)
    | st.integers()
    | st.floats()
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def mutated(draw, document):
    """A valid document with one value removed, replaced, or swapped for another of its own."""
    document = copy.deepcopy(document)
    places = list(_places(document))
    somewhere = st.integers(0, len(places) - 1).map(places.__getitem__)
    parent, key = draw(somewhere)
    change = draw(st.sampled_from(["remove", "replace", "copy"]))
    if change == "remove":
        del parent[key]
    elif change == "replace":
        parent[key] = draw(json_values)
    else:
        other, other_key = draw(somewhere)
        parent[key] = copy.deepcopy(other[other_key])
    return document
