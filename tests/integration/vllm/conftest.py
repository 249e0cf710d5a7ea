import pytest

from support.models import INVOCATION
from support.vllm.models import make_adapter, make_model
from support.vllm.server import PYTHON

collect_ignore_glob = [] if PYTHON else ["test_real*.py"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    return make_model(tmp_path_factory.mktemp("steady") / "model")


@pytest.fixture(scope="session")
def adapters(model):
    forms = {
        "a": {},
        "b": {},
        "rslora": {"r": 16, "use_rslora": True, "lora_alpha": 3},
        "one-module": {"r": 1, "modules": ["v_proj"], "lora_alpha": 8},
        "patterns": {"rank_pattern": {"k_proj": 2, "up_proj": 8}, "alpha_pattern": {"o_proj": 3}},
        "rank-32": {"r": 32},
        "judge": {"alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"},
        "critic": {"r": 8, "alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"},
    }
    return {
        name: make_adapter(model, model.parent / name, seed, **form)
        for seed, (name, form) in enumerate(forms.items())
    }


@pytest.fixture(scope="session")
def reference(model, adapters):
    """Of an adapter, by its name, or with None of the base model."""
    import functools

    from support.reference import Reference

    return functools.cache(lambda name: Reference(model, adapters.get(name)))
