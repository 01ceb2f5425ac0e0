import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_and_data_file_goes_into_the_wheel():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {
        name: ROOT / settings["package-dir"].get(name, name.replace(".", "/"))
        for name in settings["packages"]
    }
    shipped = {
        path
        for name, folder in folders.items()
        for pattern in ["*.py", *settings["package-data"].get(name, ())]
        for path in folder.glob(pattern)
    }
    present = {path for top in ("gpunn", "kernels") for path in (ROOT / top).rglob("*.*")}
    assert {path for path in present if "__pycache__" not in path.parts and path.name[0] != "."} == shipped
