import pytest

from lorakeet_tools.files import ROOT, generated_files

FILES = {str(path.relative_to(ROOT)): text for path, text in generated_files().items()}


@pytest.mark.parametrize("name", FILES)
def test_a_generated_file_has_not_drifted_from_the_schemas(name):
    assert (ROOT / name).read_text() == FILES[name], "run `make generate`"
