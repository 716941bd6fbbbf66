"""Inputs that a function takes from its process or from a library, without naming them."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from rpcloader import cached
from rpcloader.cache import call


def check_runs(cache, function, prepare, *args):
    """The second run must not get the first one's result, and a third like it must hit."""
    results = []
    for value in (2, 3, 3):
        prepare(value)
        call._known.clear()  # As in a new worker.
        hits = cache.hits
        results.append(cached(function)(*args))
        assert results[-1] == function(*args)
    assert results[0] != results[1] and cache.hits == hits + 1


@pytest.mark.parametrize("locate", [os.path.abspath, lambda name: Path.cwd() / name])
def test_the_working_folder(cache, tmp_path, monkeypatch, locate):
    for name in "23":
        (tmp_path / name).mkdir()
        (tmp_path / name / "label.txt").write_text(name)

    def read(stem):
        return Path(locate(f"{stem}.txt")).read_text()

    check_runs(cache, read, lambda value: monkeypatch.chdir(tmp_path / str(value)), "label")


def test_a_workers_own_collation_costs_no_hits(cache, monkeypatch):
    for state in (2, 3):
        monkeypatch.setitem(default_collate_fn_map, torch.Tensor, partial(print, state))
        call._known.clear()
        assert cached(lambda: torch.ones(1))() == 1
    assert cache.hits == 1


def test_the_time_zone(cache, request):
    request.addfinalizer(time.tzset)
    with pytest.MonkeyPatch.context() as patch:

        def prepare(value):
            patch.setenv("TZ", f"UTC+{value}")
            time.tzset()

        check_runs(cache, lambda: time.localtime(0).tm_hour, prepare)


def test_a_new_variable_in_a_listing_of_the_environment(cache, monkeypatch):
    def names():
        return [name for name in os.environ if name.startswith("CACHE_TEST_")]

    check_runs(cache, names, lambda value: monkeypatch.setenv(f"CACHE_TEST_{value}", ""))


@pytest.mark.parametrize("how", ["load_file", "numpy", "safe_open", "from_file"])
def test_a_mapped_file_under_a_computed_name(cache, tmp_path, how):
    for_torch = pytest.importorskip("safetensors.torch")
    from safetensors import numpy as for_numpy
    from safetensors import safe_open

    def read(stem):
        path = f"{stem}.safetensors"
        if how == "from_file":
            return torch.from_file(path, size=size, dtype=torch.uint8).tolist()
        if how == "safe_open":
            return safe_open(path, "pt").get_tensor("a").tolist()
        return (for_numpy if how == "numpy" else for_torch).load_file(path)["a"].tolist()

    def prepare(value):
        path, data = tmp_path / "0.safetensors", for_torch.save({"a": torch.ones(value)})
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)

    size = len(for_torch.save({"a": torch.ones(2)}))
    check_runs(cache, read, prepare, tmp_path / "0")


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_resolver_of_omegaconf(cache, request, is_argument):
    library = pytest.importorskip("omegaconf").OmegaConf
    request.addfinalizer(lambda: library.clear_resolver("side"))
    config = library.create({"size": "${side:}"})

    def prepare(value):
        library.clear_resolver("side")
        register = getattr(library, "register_resolver", None)
        is_current = "replace" in register.__code__.co_varnames
        (register if is_current else library.register_new_resolver)("side", lambda: value)

    if is_argument:
        check_runs(cache, lambda given: given.size, prepare, config)
    else:
        check_runs(cache, lambda: config.size, prepare)


def test_omegaconfs_command_line(cache, monkeypatch):
    library = pytest.importorskip("omegaconf").OmegaConf

    def prepare(value):
        monkeypatch.setattr(sys, "argv", ["train.py", f"size={value}"])

    check_runs(cache, lambda: library.from_cli().size, prepare)


@pytest.mark.parametrize("binding", ["cached_side.size = {}", "cached_side.size = %k\nk = {}"])
def test_a_binding_of_gin(cache, request, binding):
    gin = pytest.importorskip("gin")
    request.addfinalizer(gin.clear_config)
    with gin.config.interactive_mode():
        side = gin.configurable("cached_side")(lambda size=0: size)
    check_runs(cache, lambda: side(), lambda value: gin.parse_config(binding.format(value)))


def test_hydras_configuration_counts_only_where_it_is_used(cache, monkeypatch):
    utils = pytest.importorskip("hydra.utils")
    from hydra.conf import HydraConf
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf
    from omegaconf.basecontainer import BaseContainer

    def prepare(value):
        config = OmegaConf.create({"hydra": OmegaConf.structured(HydraConf)})
        config.hydra.runtime.cwd = f"/{value}"
        monkeypatch.setattr(HydraConfig.instance(), "cfg", config)

    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    setup_globals()
    uses, plain = OmegaConf.create({"root": "${hydra:runtime.cwd}"}), OmegaConf.create({"size": 1})
    check_runs(cache, lambda: utils.to_absolute_path("data"), prepare)
    check_runs(cache, lambda: uses.root, prepare)
    hits = cache.hits
    for value in (2, 3):
        prepare(value)
        assert cached(lambda: plain.size)() == 1
    assert cache.hits == hits + 1
