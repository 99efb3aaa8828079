"""Usage: python -m tests.simulation COUNT [FIRST_SEED]"""

import multiprocessing
import sys

from tests.simulation.world import check


def problem(seed):
    try:
        check(seed)
    except AssertionError as error:
        return f"{error}: {error.__notes__[0]}"
    return None


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    with multiprocessing.Pool() as pool:
        problems = list(filter(None, pool.imap(problem, range(first, first + count), chunksize=20)))
    print(*problems[:3], *(text.partition("\n")[0] for text in problems[3:]), sep="\n")
    print(f"{count - len(problems)} passed, {len(problems)} failed")
    sys.exit(bool(problems))
