"""Write the reference topics that come with Python as a folder of documents, for the demo."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name, text in topics.items():
    (folder / f"{name}.txt").write_text(text, encoding="utf-8")
print(f"Wrote {len(topics)} documents to {folder}")
