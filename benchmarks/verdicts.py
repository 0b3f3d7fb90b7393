"""The default `relax` against LSODA at rtol 1e-10, on the structured families of the tests.

`families` relaxes four starts of each network. `boundaries` searches for counterexamples: it bisects between
two starts whose answers differ, and grades starts from 1e-2 to 1e-6 of their distance on each side.
`equations` does both for the families of vector fields and maps, whose reference for a map is iteration.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
import sys

import joblib
import numpy as np

import ctrnn
from benchmarks.timing import print_header, print_row
from tests.equilibrium.differential import find_boundary_starts, grade_answer, integrate_reference
from tests.equilibrium.equation_families import EQUATION_FAMILIES, generate_equation_case
from tests.equilibrium.families import FAMILIES, generate_case

NETWORK_COUNTS = {2: 1500, 3: 530, 6: 400, 12: 220, 40: 80, 200: 10}  # by size, in each family
COUNT_FACTORS = {"near Hopf": 0.2}  # its references take fifty times as long
# Some of its starts keep spiking to 1e15, and take half an hour to exhaust max_steps.
SKIPPED = {("supralinear", 200)}
BOUNDARY_FRACTION = 0.15  # of the networks
EQUATION_COUNT = 200  # models in each family, of which every third has bounds
GRADES = ("right", "wrong", "undecided", "ill-conditioned")


def grade_family(mode, family, size, seeds, cache_directory):
    """Return the count of each grade, and print every case that is not right."""
    memory = joblib.Memory(cache_directory, verbose=0)
    integrate_cached = memory.cache(
        lambda key, net, start, *horizon: integrate_reference(net, start, *horizon), ignore=["net"]
    )
    counts = collections.Counter()
    for seed in seeds:
        net, starts = generate_case(family, size, seed)
        if mode == "boundaries" and (starts := find_boundary_starts(net, starts)) is None:
            continue

        def integrate(net, start, *horizon, key=(family, size, seed)):
            return integrate_cached(key, net, start, *horizon)

        result = ctrnn.relax(net, x0=starts, throw=False)
        for index, (start, status, x) in enumerate(zip(starts, result.status, result.x, strict=True)):
            counts[grade := grade_answer(net, start, status, x, integrate)] += 1
            if grade != "right":
                print(
                    grade, (family, size, seed, index), ctrnn.Status(status).name, file=sys.stderr, flush=True
                )
    return family, counts


def grade_equation_family(family, seeds):
    """Do the same for vector fields or maps, with starts near a basin boundary in every fifth model."""
    counts = collections.Counter()
    for seed in seeds:
        case = generate_equation_case(family, seed, has_bounds=seed % 3 == 2)
        boundary_starts = case.find_boundary_starts() if seed % 5 == 0 else None
        starts = case.starts if boundary_starts is None else np.vstack([case.starts, boundary_starts])
        for index, grade in enumerate(case.grade_starts(starts)):
            counts[grade] += 1
            if grade != "right":
                print(grade, (family, seed, index), file=sys.stderr, flush=True)
    return family, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["families", "boundaries", "equations"])
    parser.add_argument("--fraction", type=float, default=1.0, help="of the networks to run")
    parser.add_argument("--sizes", type=int, nargs="+", default=list(NETWORK_COUNTS))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--cache", help="a directory that keeps the references between runs")
    options = parser.parse_args()
    fraction = options.fraction * (BOUNDARY_FRACTION if options.mode == "boundaries" else 1)
    os.environ["OMP_NUM_THREADS"] = "1"
    totals = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(
        options.processes, multiprocessing.get_context("spawn")
    ) as pool:
        jobs = []
        if options.mode == "equations":
            seeds = range(int(np.ceil(EQUATION_COUNT * fraction)))
            jobs = [pool.submit(grade_equation_family, family, seeds) for family in EQUATION_FAMILIES]
        for size in () if jobs else options.sizes:
            for family in (family for family in FAMILIES if (family, size) not in SKIPPED):
                seeds = range(int(np.ceil(NETWORK_COUNTS[size] * COUNT_FACTORS.get(family, 1) * fraction)))
                jobs.append(pool.submit(grade_family, options.mode, family, size, seeds, options.cache))
        for job in jobs:
            family, counts = job.result()
            totals[family] += counts
    print_header(f"relax against LSODA: {options.mode}", "family", "cases", *GRADES)
    for family, counts in [*totals.items(), ("all", sum(totals.values(), collections.Counter()))]:
        print_row(family, counts.total(), *(counts[grade] for grade in GRADES))


if __name__ == "__main__":
    main()
