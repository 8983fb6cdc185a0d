"""A policy's keywords, misspelt or misused, get an answer that names the cause and the fix."""

import numpy as np
import pytest

import perturbax as px
from perturbax.checkpoint import delta, lossless, priority, round_robin


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": lambda path: True}, r"`exact` takes \(path\), .* `lambda path, leaf: ...`"),
        ({"exact": ["['w']"]}, "`exact` is .* Pass a function of a path and a leaf"),
        ({"blocks": lambda: "row"}, r"`blocks` takes \(\), .* `lambda path, leaf: ...`"),
        ({"ties": lambda path, leaf: None}, "`ties` takes .* `lambda path: ...`"),
        ({"ties": ["['w']"]}, "`ties` is .* Pass a mapping"),
        ({"distance": lambda new, old: 0}, "`distance` takes .* `lambda path, new, old: ...`"),
    ],
)
def test_a_function_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(px.InputError, match=message):
        priority(1 / 2, reference="copy", **options)


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match=r"takes no `block`. Did you mean `blocks`\?"):
        delta(2, block="row")
    with pytest.raises(TypeError, match=r"takes no `bits`. .* every policy takes blocks, ties"):
        lossless(bits=2)
    with pytest.raises(TypeError, match=r"takes no `scope`. Leave it out"):
        round_robin(1 / 2, scope="global")


def test_an_exact_that_matches_nothing_is_reported(caplog):
    state = {"unmatched": np.zeros(4, np.float32)}
    delta(2, exact=lambda path, leaf: leaf.shape == (4,) and leaf.dtype == np.float32).init(state)
    assert not caplog.text
    delta(2, exact=lambda path, leaf: path == "unmatched").init(state)
    assert "`exact` is true for no leaf" in caplog.text
    assert "['unmatched']" in caplog.text
