import csv
import io
import json
from typing import NamedTuple

import pytest

from gpunn.cli import main
from tests.data.samples import HEADER, sales, write_csv


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        assert self.status == 0, self.err
        return list(csv.reader(io.StringIO(self.out)))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command line in a folder that holds sales.csv."""
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "sales.csv", [HEADER, *sales(400)])

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Result(stop.value.code, *capsys.readouterr())

    return run
