"""Write a ledger with one release of exact tables, and its public/, with the installed tallyveil.

python -m tests.compatibility.write_ledger_fixture OUTPUT_DIRECTORY
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.compatibility.write_fixtures import DIRECTORY_PLACEHOLDER
from tests.storage.test_relations import ZERO, create_config, publish_release


def write_fixture(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        ledger = Path(temporary_directory, "ledger.json")
        release = publish_release(ledger.with_name("release"), create_config("young", ZERO), ledger=ledger)
        shutil.copytree(release.public, directory / "release/public")
        (directory / ledger.name).write_text(ledger.read_text().replace(temporary_directory, DIRECTORY_PLACEHOLDER))


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).resolve())
