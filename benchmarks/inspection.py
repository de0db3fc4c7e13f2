"""`quantkit inspect`, as a whole process, beside `import torch`."""

import argparse
import sys
from statistics import median

from measure import QUANTKIT, describe_machine, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    commands = {"import torch": [sys.executable, "-c", "import torch"]}
    commands |= {f"inspect {source}": [*QUANTKIT, "inspect", source] for source in arguments.sources}
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(arguments.rounds)]

    print(describe_machine())
    print("| Command | Median s | Share of `import torch` | Host GB |\n" + "|---" * 4 + "|")
    seconds = {name: median(each[name].seconds for each in rounds) for name in commands}
    for name in commands:
        memory = max(each[name].host_bytes for each in rounds) / 1e9
        print(f"| {name} | {seconds[name]:.2f} | {seconds[name] / seconds['import torch']:.2f} | {memory:.2f} |")


if __name__ == "__main__":
    main()
