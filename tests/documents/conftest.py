import pytest

from embedsmith.documents.folder import list_corpus
from embedsmith.documents.reading import read_documents


@pytest.fixture
def read(tmp_path):
    """Write files, given by name, and read the folder: the documents by name and the reasons by name."""

    def write_and_read(files, text_column=None, **options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        documents, skipped = read_documents(list_corpus(tmp_path, **options), text_column=text_column)
        return {document.name: document for document in documents}, dict(skipped)

    return write_and_read


@pytest.fixture(scope="session")
def backend():
    import tiny

    return tiny.make_tokenizer("bert").backend_tokenizer
