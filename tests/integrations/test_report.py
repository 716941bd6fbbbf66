"""What `install()` prints while a loader runs, from made-up batches on a made-up clock."""

from types import SimpleNamespace

from rpcloader.integrations import report
from rpcloader.net.messages import Timing
from rpcloader.trainer.scheduling.records import ReceivedResult


def test_a_wait_is_told_after_a_minute_and_then_only_when_its_cause_changes(monkeypatch, capfd):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(report, "time", clock)
    serving = report.ServingReport(lambda: None)
    recorder = serving.serve("train", "a")
    capfd.readouterr()

    def said_in(seconds, timing, wait_s):
        for _ in range(seconds):
            clock.now += 1
            recorder.add(ReceivedResult("a", "python", 1, timing, None), 1, wait_s)
        return capfd.readouterr().err.splitlines()

    try:
        assert not said_in(60, Timing(1, 1.0), 0.5)
        [first] = said_in(1, Timing(1, 1.0), 0.5)
        assert "waiting 50%. Bound by the nodes' CPUs" in first
        assert not said_in(600, Timing(1, 1.0), 0.8)
        [storage] = said_in(60, Timing(1, 1.0, blocked_s=0.9), 0.8)
        [fed] = said_in(600, Timing(1, 0.1), 0)
        assert "Bound by storage" in storage and "Bound by the trainer" in fed
    finally:
        serving.finish()
    assert capfd.readouterr().err.count("1,321 samples") == 1
