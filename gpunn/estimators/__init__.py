"""scikit-learn's MLP estimators, on gpunn's `Model`. docs/scikit-learn.md lists the differences."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError("gpunn's estimators need scikit-learn; run `pip install scikit-learn`") from error

from gpunn.estimators.classifier import MLPClassifier
from gpunn.estimators.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
