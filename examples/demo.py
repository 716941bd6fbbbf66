"""Runs train_plain.py, an unedited PyTorch script, with and without `rpcloader run`.

All runs have this machine's cores and no others, so the gain comes from the fast paths alone.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from photos import write_image_folder

from rpcloader.fast import machine_code

SCRIPT = Path(__file__).with_name("train_plain.py")
# Naming the default node keeps $RPCLOADER_WORKERS from adding other machines.
RUN = [sys.executable, "-m", "rpcloader", "run", "--workers", "local"]
# A node keeps an image when it sees it for the second time, so hits begin in the third epoch.
COLD_EPOCHS = 2


def train(title: str, prefix: list[str], *arguments: str) -> dict[str, Any]:
    """Shows the script's progress bar, and returns the JSON that it prints."""
    print(f"\n$ {title}", flush=True)
    command = [*prefix, sys.executable, str(SCRIPT), *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-class", type=int, default=64, help="JPEGs in each of 8 classes")
    parser.add_argument("--epochs", default="30")
    args = parser.parse_args()

    # A node would compile its kernels in the background, but these runs are too short for that.
    machine_code.compile_now()
    with tempfile.TemporaryDirectory() as folder:
        write_image_folder(Path(folder), args.per_class)
        arguments = folder, "--epochs", args.epochs
        plain = train("python train_plain.py", [], *arguments)
        served = train("rpcloader run -- python train_plain.py", [*RUN, "--"], *arguments)
        exact = train(
            "rpcloader run --seeding worker -- python train_plain.py",
            [*RUN, "--seeding", "worker", "--"],
            *arguments,
        )

    print(f"\n{'Images a second':<32}{'first epoch':>12}{'from the third':>16}{'whole run':>11}")
    runs = {"torch": plain, "rpcloader run": served, "rpcloader run --seeding worker": exact}
    whole = {name: statistics.harmonic_mean(run["rates"]) for name, run in runs.items()}
    for name, run in runs.items():
        first, later = run["rates"][0], statistics.median(run["rates"][COLD_EPOCHS:])
        gain = whole[name] / whole["torch"]
        print(f"{name:<32}{first:>12,.0f}{later:>16,.0f}{whole[name]:>11,.0f}  ({gain:.1f}x)")
    print("The first epoch includes starting the workers, and for rpcloader a local node.\n")

    if exact["images"] != plain["images"] or served["labels"] != plain["labels"]:
        sys.exit("The batches differ from torch's. Please report this.")
    print("With --seeding worker, every batch equals torch's, random crops included.")
    print("Without it, the labels come in torch's order, and the crops are other random ones.")


if __name__ == "__main__":
    main()
