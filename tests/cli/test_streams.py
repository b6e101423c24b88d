import json
from types import MappingProxyType

from streamconv.cli.streams import json_pieces


def test_the_pieces_are_the_text_that_json_writes():
    rows = [{"name": f"line\n{n}é", "shape": [n, 2], "none": {}} for n in range(150)]
    plain = {"rows": rows, "few": rows[:2], "empty": [], "steps": {1: "a", None: {}}, "half": 0.5}
    lazy = plain | {"few": iter(rows[:2]), "empty": iter(()), "steps": MappingProxyType(plain["steps"])}
    for value in (plain, lazy):
        assert "".join(json_pieces(value)) == json.dumps(plain, indent=2)
