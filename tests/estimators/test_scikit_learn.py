"""scikit-learn's own checks, and its own MLP tests run from its wheel with gpunn's classes swapped in."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpunn import MLPClassifier, MLPRegressor

# docs/scikit-learn.md explains each difference.
READ_PRIVATE_ATTRIBUTES = {"test_gradient", "test_learning_rate_warmstart", "test_adaptive_learning_rate"}
DEMAND_A_DIFFERENCE = {
    "test_mlp_diverging_loss",  # divergence passes without an error
    "test_nonfinite_params",  # huge features give scikit-learn's own message
    "test_early_stopping_stratified",  # a class of one row is refused
    "test_preserve_feature_names[MLPClassifier]",  # one class is accepted
    "test_preserve_feature_names[MLPRegressor]",  # training stops while the validation loss still falls
}
DEMAND_NO_SCALING = {
    "test_fit",  # one step, worked by hand on raw features
    "test_lbfgs_classification_maxfun[X1-y1]",  # scaled, it converges before the limit that the test awaits
}
SWAP = """
import sys, numpy, pytest, sklearn.neural_network as theirs, gpunn
for name in ("MLPClassifier", "MLPRegressor"):
    setattr(theirs, name, ours := getattr(gpunn, name))
    ours.__init__.__kwdefaults__.update(scale=sys.argv[2] == "True", device="cpu")
numpy.random.seed(0)
sys.exit(pytest.main(["-q", "-rA", "--tb=line", "-p", "no:cacheprovider", sys.argv[1]]))
"""


@pytest.mark.filterwarnings("ignore")  # the checks provoke warnings, and test for those they care about
@parametrize_with_checks(
    [MLPClassifier(max_iter=100, device="cpu"), MLPRegressor(max_iter=100, device="cpu")]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scale", [True, False])
def test_scikit_learns_own_tests(scale, tmp_path):
    import sklearn.neural_network

    tests = Path(sklearn.neural_network.__file__).parent / "tests" / "test_mlp.py"
    command = [sys.executable, "-c", SWAP, str(tests), str(scale)]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    failed = set(re.findall(r"^(?:FAILED|ERROR) \S*::(\S+)", output, re.MULTILINE))
    excused = READ_PRIVATE_ATTRIBUTES | DEMAND_A_DIFFERENCE | (DEMAND_NO_SCALING if scale else set())
    assert failed <= excused, output[-5000:]
    assert len(re.findall("^PASSED", output, re.MULTILINE)) >= 50, output[-5000:]
