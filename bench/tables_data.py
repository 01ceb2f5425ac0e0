"""The public tables that the table benchmarks use, and how pandas reads each."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd


class Case(NamedTuple):
    file: str
    target: str
    regression: bool = False
    drop: tuple[str, ...] = ()
    na: tuple[str, ...] = ()
    reading: tuple[tuple[str, Any], ...] = ()  # arguments of pandas.read_csv

    def frame(self, folder: Path) -> pd.DataFrame:
        """The table as a careful user would load it, without the rows that have no target."""
        path = folder / self.file
        if path.suffix in (".xlsx", ".parquet"):
            frame = (pd.read_excel if path.suffix == ".xlsx" else pd.read_parquet)(path)
        else:
            frame = pd.read_csv(path, **dict(self.reading))
        if isinstance(frame.columns[0], str):
            frame = frame.loc[:, ~frame.columns.str.match("Unnamed|,")]
        else:
            frame.columns = [f"column{position + 1}" for position in frame.columns]
        return frame.drop(columns=list(self.drop)).dropna(subset=self.target)


HEADERLESS = (("header", None), ("skipinitialspace", True), ("na_values", "?"))
CASES = {
    "wine": Case("winequality-red.csv", "quality", reading=(("sep", ";"),)),
    "penguins": Case("penguins.csv", "species"),
    "titanic": Case("titanic.csv", "Survived", drop=("PassengerId", "Name", "Ticket", "Cabin")),
    "iris": Case("iris.data", "column5", reading=HEADERLESS),
    "adult": Case("adult.data", "column15", reading=HEADERLESS),
    "cancer": Case("breast-cancer-wisconsin.data", "column11", drop=("column1",), reading=HEADERLESS),
    "letters": Case("letterdata.csv", "letter"),
    "attrition": Case("emp_attrition_bom.csv", "Attrition", drop=("EmployeeNumber",)),
    "housing": Case("california_housing.csv", "median_house_value", True),
    "air": Case(
        "AirQualityUCI.csv",
        "CO(GT)",
        True,
        ("Date", "Time"),
        ("-200",),
        (("sep", ";"), ("decimal", ","), ("na_values", ("-200", "-200,0"))),
    ),
    "climate": Case("climat_quebec_bom.csv", "Temp_max", True, ("Date_Heure", "Temp_ave")),
    "energy": Case("ENB2012_data.xlsx", "Y1", True, ("Y2",)),
    "diamonds": Case("diamonds.parquet", "price", True, ("_c0",)),
}
