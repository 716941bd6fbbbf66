"""Samples that compare with `==`. In a test's own module, each node would import all of that."""

from tests.toys import die, draws, first_time


def sample(index):
    return index, *draws().tolist()


def listed(one):
    return [one]


def dying_once(marker, index):
    return die() if index == 10 and first_time(marker) else sample(index)


def failing_on(unlucky, index):
    if (made := sample(index)) in unlucky:
        raise ValueError("an empty crop")
    return made
