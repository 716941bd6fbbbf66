"""The command line: run the chosen benchmarks and report on them."""

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.bench import Bench, Options, Skipped, open_bench
from benchmarks.chart import draw_chart
from benchmarks.results import Row
from benchmarks.suites import BENCHMARKS, GROUPS


def parse_arguments() -> argparse.Namespace:
    listed = {name: run.__doc__ for name, run in BENCHMARKS.items()}
    listed |= {group: f"All of: {', '.join(names)}." for group, names in GROUPS.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:12} {description}" for name, description in listed.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="benchmarks to run (default: all, listed below)")
    add("--rounds", type=int, default=Options.rounds, help="turns that each contender gets")
    add("--seconds", type=float, default=Options.seconds, help="timed part of a turn")
    add(
        "--only",
        action="append",
        type=str.lower,
        metavar="CONTENDER",
        help="such as torch, rpcloader or 'rpcloader, cache off'; may be repeated",
    )
    add("--json", type=Path, metavar="FILE", help="write every round's figures")
    add("--chart", type=Path, metavar="FILE.png", help="draw the throughput ratios")
    args = parser.parse_args()
    args.names = [name for given in args.names for name in GROUPS.get(given, [given])]
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark named {', '.join(unknown)}; there are {', '.join(listed)}")
    if args.rounds < 1 or not 0 < args.seconds <= 600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 600")
    for path in (args.json, args.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: no such folder")
    return args


def run_with_time_limit(name: str, bench: Bench) -> list[Row]:
    limit_s = round(180 + bench.options.rounds * (30 + 20 * bench.options.seconds))

    def give_up(*_: object) -> None:
        raise RuntimeError(f"{name} did not finish in {limit_s} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit_s)
    try:
        return [row for row in BENCHMARKS[name](bench) if row.rounds]
    finally:
        signal.alarm(0)


def main() -> int:
    args = parse_arguments()
    options = Options(args.rounds, args.seconds, tuple(args.only or ()))
    rows: list[Row] = []
    failed = False
    with open_bench(options) as bench:
        notes = bench.notes
        for name in dict.fromkeys(args.names or BENCHMARKS):
            started = time.monotonic()
            try:
                rows += run_with_time_limit(name, bench)
            except Skipped as reason:
                notes.append(f"{name}: skipped, {reason}.")
            except Exception as error:  # One failure should not cost the others' results.
                traceback.print_exc()
                notes.append(f"{name}: FAILED, {error!r}.")
                failed = True
            print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)

    if options.only and not rows:
        notes.append(f"These benchmarks measured no contender named {' or '.join(options.only)}.")
    print(report.as_markdown(rows, notes, options))
    if args.json:
        args.json.write_text(report.as_json(rows, notes, options))
    if args.chart and not draw_chart(rows, args.chart):
        print("No chart: no throughput row has both rpcloader and a peer.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
