import pytest

from tests.scripts import output_of

COLLAPSES = """
    import mmap, os, re
    from pathlib import Path
    from rpcloader.node.shared.posix import collapse_into_huge_pages

    def filled():
        region = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
        region.write(data)
        return region

    data = os.urandom(32 << 20)
    trial, kept = filled(), filled()
    try:
        trial.madvise(25)  # MADV_COLLAPSE
    except OSError:
        print("declined")
    trial.close()
    collapse_into_huge_pages()
    assert kept[:] == data
    print(re.search(r"AnonHugePages: +([0-9]+)", Path("/proc/self/smaps_rollup").read_text())[1])
"""


def test_a_process_can_move_into_huge_pages(tmp_path):
    output = output_of(tmp_path, COLLAPSES, fresh=True)
    if "declined" in output:
        pytest.skip("this kernel gives no huge pages on request")
    assert int(output) >= 16 << 10
