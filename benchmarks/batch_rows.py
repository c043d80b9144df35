"""Prints the load test's sentences as rows for `motet batch`, with their lengths forced.

python benchmarks/batch_rows.py qwen-1.7b 20000 > rows.jsonl
"""

import argparse
import itertools
import json
from dataclasses import replace

from motet.bench.kinds import Kind
from motet.bench.suites import SUITES
from motet.bench.texts import lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("rows", type=int)
    arguments = parser.parse_args()
    # A file keeps its first frame, so no frame is added to make up for a discarded one.
    workload = replace(SUITES[arguments.suite].workload, discard=0)
    script = itertools.cycle(lines())
    for _ in range(arguments.rows):
        request = workload.request(Kind(transport="file"), script)
        fields = {
            name: value for name, value in request.fields.items() if name != "response_format"
        }
        print(json.dumps({"input": request.sentences[0], **fields}))


if __name__ == "__main__":
    main()
