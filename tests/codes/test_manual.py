import re
from pathlib import Path


def test_the_examples_run_and_their_assertions_hold():
    page = (Path(__file__).parents[2] / "docs" / "codes.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["repaired"]["w"].tolist() == names["shards"]["w"].tolist()
