import json
from pathlib import Path

from flowguard.eval.tables import BLOCK, filled

DOCS = Path(__file__).parents[2] / "docs"


def test_the_docs_tables_come_from_results_json():
    page = (DOCS / "results.md").read_text("utf-8")
    assert BLOCK.search(page)
    assert filled(page, json.loads((DOCS / "results.json").read_bytes())) == page
