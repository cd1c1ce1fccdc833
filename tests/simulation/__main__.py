"""Run seeds until there have been enough crashes, or replay one and tell its story."""

import argparse
import logging
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.simulation.simulation import simulate


def replay(seed):
    with TemporaryDirectory() as folder:
        for simulation in simulate(seed, Path(folder), print):
            print(simulation.digest())


def survey(seeds, crashes):
    """Returns the seeds that failed."""
    logging.disable(logging.WARNING)
    tally, failed = Counter(), []
    for seed in seeds:
        try:
            with TemporaryDirectory() as folder:
                for simulation in simulate(seed, Path(folder)):
                    tally += simulation.tally
        except Exception as error:
            failed.append(seed)
            print(f"{type(error).__name__}: {error}", *error.__notes__, sep="\n  ", flush=True)
        tally["seeds"] += 1
        if crashes and (tally["crashes"] >= crashes or len(failed) >= 100):
            break
    for name, number in sorted(tally.items()):
        print(f"{number:>12,}  {name}")
    print(
        f"{len(failed)} of {tally['seeds']:,} seeds failed, in {time.process_time():.0f} s of CPU:", *failed
    )
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--seed", type=int, help="replay this one")
    choice.add_argument("--seeds", type=int, help="run this many")
    choice.add_argument("--crashes", type=int, help="run until there have been this many")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    given = parser.parse_args()
    if given.seed is not None:
        replay(given.seed)
    else:
        seeds = count(given.first) if given.crashes else range(given.first, given.first + given.seeds)
        sys.exit(bool(survey(seeds, given.crashes)))
