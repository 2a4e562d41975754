"""Add the current notebooks to the shipped editions, so that a later release can update them."""

import json

from cflow_lab.course.notebooks import EDITIONS, fingerprint, shipped_editions, shipped_notebooks

if __name__ == "__main__":
    editions = shipped_editions()
    for path in shipped_notebooks():
        if (edition := fingerprint(path)) not in editions.setdefault(path.name, []):
            editions[path.name].append(edition)
            print(f"Added {path.name}")
    listed = {name: [edition._asdict() for edition in editions[name]] for name in sorted(editions)}
    EDITIONS.write_text(json.dumps(listed, indent=1) + "\n")
