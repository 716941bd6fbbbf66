"""The user's own modules reach nodes that have never seen them."""

import importlib
import os
import shutil
import sys
import threading
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcloader import RemoteDataLoader, RemoteDataset, WorkerPool
from rpcloader.usercode.capture import user_modules
from tests.scripts import output_of, write_files

PROJECT = {
    "shop/__init__.py": "",
    "shop/data/sets.py": """
        from ..goods import Item

        class Shelf:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                import pricing
                from . import stock
                if index == 7:
                    raise KeyError("no such shelf")
                return Item(pricing.PRICE + stock.COUNT)
    """,
    "shop/data/stock.py": "COUNT = 1",
    "shop/goods.py": """
        class Item:
            def __init__(self, price):
                self.price = price
    """,
    "pricing.py": "PRICE = 10",
    "plugin.py": "NAME = 'found'",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_files(tmp_path, PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    forget_project()


def forget_project():
    for name in [name for name in sys.modules if name.split(".")[0] in ("shop", "pricing")]:
        del sys.modules[name]


def shelf():
    return importlib.import_module("shop.data.sets").Shelf


def test_threads_that_read_a_module_at_once_see_no_reload(project, monkeypatch):
    together, parse = threading.Barrier(2), user_modules.parse

    def parse_together(text):
        if text == PROJECT["plugin.py"]:
            together.wait(30)
        return parse(text)

    user_modules.collect([], [])
    monkeypatch.setattr(user_modules, "parse", parse_together)
    with ThreadPoolExecutor(2) as threads:
        shipped = list(threads.map(lambda _: user_modules.collect([], ["plugin"]), range(2)))
    assert not any(map(user_modules.was_reloaded, shipped))


def test_a_further_search_gives_only_what_is_new(project):
    # As text, or the search would find these imports in this file.
    late = types.FunctionType(compile("import plugin, pricing", "late", "exec"), {})
    (project / "shop/unreadable.py").write_bytes(b"\xff")
    found = user_modules.collect([], ["shop"])
    assert {"shop", "pricing"} <= found.keys()
    assert list(user_modules.collect([late], ["shop"], but=found)) == ["plugin"]


def test_packages_and_late_imports_travel_and_leave_no_file(launchers, project):
    ds = RemoteDataset(launchers[0].address, shelf())
    assert "pricing" not in sys.modules
    shutil.rmtree(project)
    [items] = RemoteDataLoader(ds, 2, collate_fn=list)
    assert [(type(item), item.price) for item in items] == [
        (sys.modules["shop.goods"].Item, 11)
    ] * 2
    with pytest.raises(KeyError) as caught:
        ds[7]
    assert 'raise KeyError("no such shelf")' in "".join(traceback.format_exception(caught.value))
    assert not os.listdir(launchers[0].folder)


def test_edited_code_is_used_while_another_trainer_keeps_its_own(node, project):
    old = RemoteDataset(WorkerPool(node), shelf())
    importlib.import_module("pricing")
    old_loader = RemoteDataLoader(old, collate_fn=lambda items: items[0].price)
    under_way = iter(old_loader)
    write_files(project, {"pricing.py": "PRICE = 200"})
    forget_project()
    importlib.import_module("pricing")
    assert RemoteDataset(WorkerPool(node), shelf())[0].price == 201
    assert old[0].price == 11 and list(under_way) == [11, 11]


def test_ship_adds_a_module_or_turns_shipping_off(node, project):
    def make(name="plugin"):
        return [importlib.import_module(name).NAME]

    with pytest.raises(ModuleNotFoundError, match=r"'plugin' on .*ship="):
        RemoteDataset(node, make)
    assert RemoteDataset(WorkerPool(node, ship=["plugin"]), make)[0] == "found"
    with pytest.raises(ModuleNotFoundError, match="'shop'"):
        RemoteDataset(WorkerPool(node, ship=False), shelf())
    with pytest.raises(ValueError, match="ship names 'absent'"):
        RemoteDataset(WorkerPool(node, ship="absent"), make)


def test_a_script_needs_no_main_guard_and_gets_its_own_classes_back(node, project):
    script = """
        import dataclasses, sys
        from rpcloader import RemoteDataLoader, RemoteDataset

        trained = []

        @dataclasses.dataclass
        class Sample:
            value: int

            def train(self):
                trained.append(self.value)

        class Data:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                from pricing import PRICE
                return Sample(index + PRICE)

        for sample in RemoteDataLoader(RemoteDataset(sys.argv[1], Data), collate_fn=lambda s: s[0]):
            assert type(sample) is Sample
            sample.train()
        print(trained)
    """
    assert output_of(project, script, node) == "[10, 11]\n"
