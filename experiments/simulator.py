"""A stand-in for a slow outside program: `python simulator.py SETTING SECONDS JOB [LOG]`.

It prints a synthetic yield, which has a low peak near 0.2 and its highest near 0.7.
"""

import math
import sys
import time


def true_yield(setting: float) -> float:
    return math.exp(-(((setting - 0.7) / 0.2) ** 2)) + 0.6 * math.exp(
        -(((setting - 0.2) / 0.15) ** 2)
    )


if __name__ == "__main__":
    setting, seconds, job, *logs = sys.argv[1:]
    time.sleep(float(seconds))
    for log in logs:
        with open(log, "a") as lines:
            print(job, setting, file=lines)
    print(true_yield(float(setting)))
