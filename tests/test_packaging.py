import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_folder_of_source_is_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert found <= set(settings["packages"])
