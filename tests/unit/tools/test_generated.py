import re
from typing import get_args

import pytest
from pydantic import BaseModel

from lorakeet_core.config import settings
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_tools.files import ROOT, generated_files

FILES = {str(path.relative_to(ROOT)): text for path, text in generated_files().items()}


@pytest.mark.parametrize("name", FILES)
def test_a_generated_file_has_not_drifted_from_the_schemas(name):
    assert (ROOT / name).read_text() == FILES[name], "run `make generate`"


def keys_of(schema, prefix=""):
    """Yield each key that holds a value, as the models themselves spell it."""
    for field in schema.model_fields.values():
        kind, *_ = get_args(field.annotation) or [field.annotation]
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from keys_of(kind, f"{prefix}{field.alias}.")
        else:
            yield prefix + field.alias


@pytest.mark.parametrize(
    ("schema", "page", "heading"),
    [
        (settings.PoolSettings, "settings", "`pools.NAME`"),
        (settings.SourceSettings, "settings", "`sources`"),
        (settings.TenantSettings, "settings", "`tenants.NAMESPACE`"),
        (settings.RoutingSettings, "settings", "`routing`"),
        (settings.AuthSettings, "settings", "`auth`"),
        (AdapterSpec, "adapter", "Adapter fields"),
    ],
)
def test_the_reference_lists_exactly_the_keys_there_are(schema, page, heading):
    table = FILES[f"docs/reference/{page}.md"].split(f"# {heading}\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"(?m)^\|`([\w.]+)`", table))
    for copy, original in re.findall(r"(?m)^\|`([\w.]+)`.*same keys as `([\w.]+)`", table):
        listed |= {key.replace(original, copy, 1) for key in listed if key.startswith(original)}
    parents = {key.rpartition(".")[0] for key in listed}
    assert listed - parents == set(keys_of(schema))
