"""Write a release that serves requests, its ledger and one answer, with the installed tallyveil.

python -m tests.compatibility.write_on_demand_fixture OUTPUT_DIRECTORY
"""

import sys
import tempfile
from pathlib import Path

import pipeline
from tests.compatibility.write_fixtures import DIRECTORY_PLACEHOLDER
from tests.hypercubes import CELL_KEY, create_config

TABLES = {"t": {"query": "total", "levels": ["town", "grid"]}}
STEP = CELL_KEY | {"on_demand": {"forbidden_pairs": [["grid", "town"]]}}


def write_fixture(directory):
    directory.mkdir()
    with tempfile.TemporaryDirectory() as input_directory:
        config = create_config(Path(input_directory), TABLES, [STEP], has_grid=True)
        pipeline.run(config, directory / "release", ledger=(ledger := directory / "ledger.json"))
    pipeline.request_table(directory / "release", "sex", level="town", out=directory / "answer", ledger=ledger)
    (directory / "ledger.json.lock").unlink()
    for path in [ledger, *(directory / "release/confidential" / name for name in ("run.json", "notes.txt"))]:
        text = path.read_text().replace(str(directory), DIRECTORY_PLACEHOLDER)
        path.write_text(
            text.replace(input_directory, DIRECTORY_PLACEHOLDER).replace(str(Path.cwd()), DIRECTORY_PLACEHOLDER)
        )


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).resolve())
