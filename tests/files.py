import json


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
