"""Parts to build datasets, iterators and samplers from. Nodes import it, so it stays light."""

import functools

from torch.utils.data import IterableDataset, get_worker_info


class KeyErrors:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return {}[name]


class BadLength:
    def __len__(self):
        raise RuntimeError("no length")


class Touchy:
    """Like NumPy's view of an .npz, it raises even when asked for its class."""

    def __getattribute__(self, name):
        if name.startswith("__reduce") or name == "__getstate__":
            return object.__getattribute__(self, name)
        raise KeyError(name)

    def __reduce_ex__(self, _):
        return new_touchy, ()

    def __hash__(self):
        raise KeyError("hash")


def new_touchy():
    return Touchy()


class HoldsTouchy:
    def __init__(self, *args):
        super().__init__(*args)
        self.touchy = [Touchy(), Touchy()]


class Plain:
    pass


class OnlyNext:
    """torch asks no more of an iterator."""

    def __init__(self, items):
        self.items, self.at = items, 0

    def __next__(self):
        self.at += 1
        if self.at > len(self.items):
            raise StopIteration
        return self.items[self.at - 1]


class Rewinding(OnlyNext):
    def __iter__(self):
        self.at = 0
        return self


class Resuming(OnlyNext):
    """After its end it would go on, but torch never asks again."""

    def __next__(self):
        if self.at == len(self.items):
            self.at = 0
            raise StopIteration
        return super().__next__()


class Stateful(Rewinding):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class BrokenSave(Stateful):
    def state_dict(self):
        raise NotImplementedError


class BrokenLoad(Stateful):
    def load_state_dict(self, state):
        raise NotImplementedError


class Listed(OnlyNext):
    def __iter__(self):
        return self


ITERATORS = [OnlyNext, Listed, Rewinding, Resuming, Stateful, BrokenSave, BrokenLoad]
QUIRKS = [Plain, KeyErrors, BadLength, HoldsTouchy]


class Source:
    def __init__(self, length, iterator, hook=None):
        self.length, self.iterator, self.hook = length, iterator, hook

    def share(self):
        info = get_worker_info()
        return range(info.id, self.length, info.num_workers) if info else range(self.length)


class ReturnsIterator(Source):
    def __iter__(self):
        return self.iterator(Hooked(self.share(), self.hook))


class IsIterator(Source):
    """It has no reader until __iter__ has run."""

    def __iter__(self):
        self.items, self.at = Hooked(self.share(), self.hook), 0
        return self


class Hooked:
    def __init__(self, items, hook):
        self.items, self.hook = items, hook

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if self.hook is not None:
            self.hook(self.items[index])
        return self.items[index]


@functools.cache
def class_of(*bases):
    return type("Shaped", bases, {"__module__": "__main__"})


def shaped(quirk, is_iterator, iterator, length, hook=None, base=IterableDataset):
    bases = (IsIterator, iterator) if is_iterator else (ReturnsIterator,)
    # An iterator that is the dataset itself takes only its methods from that class.
    return class_of(quirk, *bases, base)(length, iterator, hook)


def first_field(batch):
    return batch[0] if isinstance(batch, tuple) else [sample[0] for sample in batch]
