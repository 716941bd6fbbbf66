import pickle

from hypothesis import given
from hypothesis import strategies as st

from rpcloader.payload.comparison.canonical import canonical

ATOMS = st.text("ab", max_size=2) | st.integers(0, 300) | st.none()
VALUES = st.recursive(
    ATOMS | st.frozensets(ATOMS) | st.sets(ATOMS),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(ATOMS, inner),
    max_leaves=6,
)


def form_of(value):
    return canonical(pickle.dumps(value, 5))


@given(VALUES, VALUES)
def test_only_equal_objects_have_equal_forms(one, other):
    assert one == other or form_of(one) != form_of(other)


def test_a_sets_order_and_the_sharing_of_strings_make_no_difference():
    word, shared = "word", [1]
    one = [{0, 8}, word, word, shared, shared]
    other = [{8, 0}, word, "".join(word), shared, shared]
    assert list(one[0]) != list(other[0]) and form_of(one) == form_of(other)
    assert form_of(one) != form_of([*one[:-1], [1]])
