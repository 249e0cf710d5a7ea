"""`lorakeet up` and `lorakeet check` for a pool on vLLM."""

import json

import jsonschema
import openai
import pytest

from lorakeet_cli.models import find_model
from lorakeet_cli.up.command import _launches
from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.config.vllm_arguments import check_argument
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.check import check_source
from support import models
from support.cluster import Cluster, adapter_yaml
from support.vllm.driver import DEVICE_SIZE, SETTINGS
from support.vllm.models import CONFIG, TOOL_CALL, prompt_of
from support.vllm.tapes import taped_vllm

SCHEMA = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"type": "object", "additionalProperties": False}
TOKEN = {"LORAKEET_ADMIN_TOKEN": "admin"}


@pytest.fixture(scope="module")
def cluster(model, adapters, tmp_path_factory):
    file = tmp_path_factory.mktemp("up") / "adapters.yaml"
    manifests = [adapter_yaml(name, adapters[name]) for name in ("a", "rank-32")]
    file.write_text("---\n".join(manifests))
    with taped_vllm("up", model, SETTINGS | DEVICE_SIZE) as url:
        flags = [f"--set={each}" for each in ("engine=vllm", f"vllm.url={url}", "slots=4")]
        with Cluster(file, "--model", model, *flags, env=TOKEN) as cluster:
            yield cluster


def chat(cluster, **options):
    messages = [{"role": "user", "content": "Is it?"}]
    reply = cluster.client.chat.completions.create(
        model="a", messages=messages, temperature=0, max_tokens=120, **options
    )
    return reply.choices[0]


@pytest.mark.taped
def test_the_router_predicts_the_cached_tokens_that_vllm_reports(cluster, reference):
    prompt = prompt_of(300)
    for turn, cached in [(prompt, 0), (prompt, 256), (prompt[:250], 128), (prompt[:128], 0)]:
        reply = cluster.complete("a", turn, 3)
        assert reply.text == reference("a").text(turn, 3)
        assert reply.cached == cluster.predicted_hits(reply) == cached


def test_a_server_without_the_connector_is_told_what_to_add(cluster):
    (agent,) = cluster.agents().values()
    assert "lorakeet connector FOLDER" in agent["noTiersBecause"]
    assert agent["noTiersBecause"] in cluster.output


@pytest.mark.taped
def test_replies_keep_to_a_schema_and_tools_are_called_with_the_models_own_token(cluster):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    reply = chat(cluster, response_format=form)
    jsonschema.validate(json.loads(reply.message.content), SCHEMA)
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    eager = {"logit_bias": {str(TOOL_CALL): 100}, "parallel_tool_calls": False}
    (call,) = chat(cluster, tools=tools, **eager).message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    gbnf = {"structured_outputs": {"grammar": 'root ::= ("yes" | "no") "!"'}}
    assert chat(cluster, extra_body=gbnf).message.content in ("yes!", "no!")
    with pytest.raises(openai.BadRequestError, match="no min_tokens or ignore_eos with a schema"):
        chat(cluster, response_format=form, extra_body={"min_tokens": 1})


def test_vllms_own_rank_limit_holds_and_its_device_cache_cannot_change_live(cluster):
    cluster.wait_refused("rank-32", "above the pool's maxRank of 16")
    refusal = cluster.http.patch(
        f"{cluster.admin_url}/admin/settings/default",
        json={"kv.device.size": "1Mi"},
        headers={"Authorization": "Bearer admin"},
    )
    assert refusal.status_code == 400 and "vLLM fixes its device cache" in refusal.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "lm_head"], "save": False}, "LoRA on lm_head"),
        ({"target_modules": ["embed_tokens"], "save": False}, "LoRA on embed_tokens"),
        ({"save": True}, "saved embeddings"),
        ({"vocab_size": 400, "save": True}, "resized vocabulary"),
        ({"layers_to_transform": [1], "use_rslora": True}, None),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
async def test_check_refuses_what_vllm_would_ignore(tiny_model, tmp_path, options, cause):
    folder = models.make_adapter(tiny_model, tmp_path / "adapter", 0, **options)
    pool = PoolSettings.model_validate({"model": str(tiny_model), "engine": "vllm"})
    report = await check_source(folder.as_uri(), None, tiny_model, pool, 2**30, own_tokenizer=True)
    assert cause in report.refusal.message if cause else report.refusal is None


def test_vllm_takes_text_models_that_the_torch_engine_cannot(model, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    config = CONFIG | {"model_type": "gemma2", "quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_model(str(tmp_path), "vllm") == tmp_path
    with pytest.raises(SetupError, match="try engine: vllm"):
        find_model(str(tmp_path), "torch")
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"depth": 1}}))
    with pytest.raises(SetupError, match="is multimodal"):
        find_model(str(tmp_path), "vllm")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--chat-templ=a", "set chatTemplate"),
        ("--kv_events_conf.topic", "the agent depends on"),
        ("--no-enable-prefix", "the agent depends on"),
        ("--kv-cache-memory=1", "set kv.device.size"),
    ],
)
def test_an_abbreviation_is_refused_as_the_whole_argument_is(argument, cause):
    with pytest.raises(ValueError, match=cause):
        check_argument(argument)


def test_an_argument_that_only_begins_like_a_refused_one_is_taken():
    for argument in ("--watermark=0.1", "-sc.method=ngram", "--tokenizer-mode=hf", "-1", "-"):
        assert check_argument(argument) == argument


async def test_two_pools_may_not_share_a_vllm(tmp_path):
    pool = {"engine": "vllm", "vllm": {"url": "http://127.0.0.1:1"}}
    settings = Settings.model_validate({"pools": {name: pool | {"model": name} for name in "ab"}})
    with pytest.raises(SetupError, match="two pools have the same"):
        await _launches(settings, None, tmp_path, "token")
