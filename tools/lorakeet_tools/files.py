"""Lists the generated files, with the text that each should hold."""

import json
from pathlib import Path

import yaml

from lorakeet_tools.chart_quantities import quantities_template
from lorakeet_tools.crd import adapter_crd
from lorakeet_tools.dashboard import dashboard
from lorakeet_tools.reference import adapter_page, settings_page
from lorakeet_tools.values_schema import values_schema
from lorakeet_tools.vllm_facts import vllm_facts

ROOT = Path(__file__).parents[2]
NOTICE = "Written by `make generate`. Do not edit."


def generated_files() -> dict[Path, str]:
    crd = f"# {NOTICE}\n" + yaml.safe_dump(adapter_crd(), sort_keys=False, width=100)
    values = json.dumps({"$comment": NOTICE} | values_schema(), indent=2) + "\n"
    panels = json.dumps({"__comment": NOTICE} | dashboard(), indent=1) + "\n"
    vllm = f"# {NOTICE}\n" + yaml.safe_dump(vllm_facts(), width=200)
    quantities = "{{/* " + NOTICE + " */}}\n" + quantities_template()
    return {
        ROOT / "crds/adapters.yaml": crd,
        # A packaged chart can read only its own files.
        ROOT / "charts/lorakeet/files/adapters.yaml": crd,
        ROOT / "charts/lorakeet/files/dashboard.json": panels,
        ROOT / "charts/lorakeet/files/vllm.yaml": vllm,
        ROOT / "charts/lorakeet/templates/_quantities.tpl": quantities,
        ROOT / "charts/lorakeet/values.schema.json": values,
        ROOT / "docs/reference/settings.md": f"<!-- {NOTICE} -->\n" + settings_page(),
        ROOT / "docs/reference/adapter.md": f"<!-- {NOTICE} -->\n" + adapter_page(),
    }
