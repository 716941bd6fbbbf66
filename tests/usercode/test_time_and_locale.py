"""The trainer's time zone and locale hold on a node."""

import datetime
import locale
import os
import time

import pytest

from rpcloader import DatasetMismatchError, WorkerPool
from rpcloader.payload.steps import TimeZone, utc_offsets
from rpcloader.usercode.restore import environment
from tests.scripts import output_of


@pytest.fixture
def set_zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: (patch.setenv("TZ", name), time.tzset())
    time.tzset()


def hour():
    return datetime.datetime.fromtimestamp(1_700_000_000).hour


def test_a_zone_that_the_shell_exported_holds_and_a_nodes_own_does_not(
    start_node, tmp_path, monkeypatch
):
    script = """
        import os, sys, time
        from rpcloader import WorkerPool

        def look():
            return time.localtime(0).tm_hour

        time.tzset()  # A preloaded Python has started with another zone.
        for per_node in ((), "TZ"):
            with WorkerPool(sys.argv[1], per_node=per_node) as pool:
                print(pool.submit(look).result())
        os.environ.pop("TZ")
        time.tzset()
        with WorkerPool(sys.argv[1]) as pool:
            print(pool.submit(look).result() == look())
    """
    launcher = start_node(env={"TZ": "AAA-5:15"})
    monkeypatch.setenv("TZ", "JST-9")
    out = output_of(tmp_path, script, launcher.address)
    assert out.split() == ["9", "5", "True"]


def test_a_zone_that_is_set_later_holds_from_then_on(node, set_zone):
    with WorkerPool(node) as pool:
        for name, expected in (("JST-9", 7), ("EST5EDT,M3.2.0,M11.1.0", 17)):
            set_zone(name)
            assert pool.submit(hour).result() == hour() == expected


def test_a_node_that_lacks_the_zones_file_takes_its_rule_or_refuses(set_zone):
    set_zone("Nowhere/Unknown")
    with pytest.raises(DatasetMismatchError, match="Install tzdata"):
        environment.adopt_time_zone(TimeZone((3600, 7200), ("UTC0",)))
    environment.adopt_time_zone(TimeZone((3600, 7200), ("CET-1CEST,M3.5.0,M10.5.0/3", "UTC0")))
    assert utc_offsets() == (3600, 7200)


def test_the_locale_and_its_variables_follow_the_trainer(node, monkeypatch, request):
    def look():
        return locale.setlocale(locale.LC_COLLATE), os.getenv("LANGUAGE")

    before = locale.setlocale(locale.LC_COLLATE)
    request.addfinalizer(lambda: locale.setlocale(locale.LC_COLLATE, before))
    locale.setlocale(locale.LC_COLLATE, "C.UTF-8")
    monkeypatch.setenv("LANGUAGE", "fy")
    with WorkerPool(node) as pool, WorkerPool(node, per_node="LC_*") as own:
        assert pool.submit(look).result() == ("C.UTF-8", "fy")
        collation, language = own.submit(look).result()
    assert collation == "C" and language != "fy"


def test_a_locale_that_a_node_lacks_is_refused():
    with pytest.raises(DatasetMismatchError, match=r"lacks the locale 'xx_XX.UTF-8'.*LC_COLLATE"):
        environment.adopt_locale((("LC_COLLATE", "xx_XX.UTF-8"),))
