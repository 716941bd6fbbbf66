import signal

import pytest

from tests.integrations.ranks import TIMEOUT_S, run_ranks

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(TIMEOUT_S + 60)]

STEPS = 4
STEPS_DONE = {"0 4": STEPS, "1 2": STEPS + 2, "1 5": 2 * STEPS}


def test_two_ranks_resume_exactly_and_a_lost_node_changes_nothing(node, start_node, tmp_path):
    doomed = start_node(name="doomed")
    (tmp_path / "doomed").write_text(str(doomed.pid))
    seen = run_ranks("with_fabric", 2, [node, doomed.address], tmp_path)
    assert doomed.process.wait(10) == -signal.SIGKILL
    assert all("a" in places <= {"a", "doomed"} for places in seen["places"])
    assert seen["batches"] == [3 * STEPS] * 2
    for rank in range(2):
        for kind in ("remote", "stateful"):
            unbroken = seen[kind][rank]
            assert [[index for index, _ in step] for step in unbroken] == seen[f"{kind} order"][
                rank
            ]
            for when, done in STEPS_DONE.items():
                assert seen[f"{kind} {when}"][rank] == unbroken[done:], (kind, when)
