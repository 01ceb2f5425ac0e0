"""The pandas and scikit-learn script that `gpunn train` replaces.

python bench/tables_sklearn.py FOLDER letters
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tables_data import CASES


def preprocessing(X: pd.DataFrame) -> Any:
    numbers = list(X.select_dtypes("number"))
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), [n for n in X if n not in numbers]),
    )


def pipeline(X: pd.DataFrame, regression: bool, **options: Any) -> Any:
    if not regression:
        return make_pipeline(preprocessing(X), MLPClassifier(random_state=0, **options))
    scaled = TransformedTargetRegressor(MLPRegressor(random_state=0, **options), transformer=StandardScaler())
    return make_pipeline(preprocessing(X), scaled)


if __name__ == "__main__":
    case = CASES[sys.argv[2]]
    X = case.frame(Path(sys.argv[1]))
    y = X.pop(case.target)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
    print(pipeline(X, case.regression).fit(X, y).score(X_test, y_test))
