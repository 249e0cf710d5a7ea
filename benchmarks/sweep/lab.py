"""The clusters that cases run on. Each is a real `lorakeet up`, started when it is first needed."""

import json
import os
import re
import shutil
import tempfile
from array import array
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_cli.models import find_model
from support import tool_templates
from support.cluster import LORAKEET, Cluster, adapter_yaml, key_yaml
from support.models import SMOLLM
from support.replies import FORMS
from support.vllm import models
from support.vllm.server import ONE_THREAD, PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT
from sweep.meter import Meter, run_command
from sweep.scripted_engine import CONTEXT, VOCAB_SIZE

ADMIN_TOKEN = "hush-admin"
ENGINE_CONTEXT = 8192
ADAPTERS_OF_A_TENANT = 10
_END = "<|end|>"
_TEMPLATES = {name: template for name, (template, _) in FORMS.items()}
_TEMPLATES["thinker"] = tool_templates.THINKER
_FAILED_STREAM = re.compile(r'^(event: (error|response.failed)|data: \{"error")', re.MULTILINE)


class Site:
    """A running cluster."""

    def __init__(self, cluster, folder, key="any"):
        self.cluster = cluster
        self.folder = folder
        """It follows the YAML files here."""
        self.key = key
        self.meter = Meter(cluster.process.pid)
        self.start = self.meter.since_start()

    def send(self, path, body=None, sign="", method=None, key=None):
        """Make a request, and check that it succeeds and that its reply holds `sign`."""
        is_admin = not path.startswith(("/v1", "/tokenize", "/detokenize", "/openapi"))
        response = self.cluster.http.request(
            method or ("GET" if body is None else "POST"),
            (self.cluster.admin_url if is_admin else self.cluster.url) + path,
            json=body,
            headers={
                "authorization": f"Bearer {ADMIN_TOKEN if is_admin else key or self.key}",
                "x-lorakeet-api-key": self.key,
            },
        )
        text = response.text
        assert response.status_code == 200, text[:500]
        assert not _FAILED_STREAM.search(text) and sign in text, text[-500:]
        return response

    def measure(self, *request, **options):
        return self.meter.during(lambda: self.send(*request, **options))


class Lab(ExitStack):
    def __init__(self):
        super().__init__()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.tokenizer = Tokenizer.from_file(
            str(find_model(SMOLLM, weights=False) / "tokenizer.json")
        )
        self.tokenizer.add_special_tokens(["<|start|>", _END])
        pieces = sorted(self.tokenizer.get_vocab())
        self.vocabulary = [piece[1:] for piece in pieces if re.fullmatch("Ġ[a-z]+", piece)]
        self._sites = {}
        self._running = self.enter_context(ExitStack())
        self.script("Yes.")

    def stop_clusters(self):
        self._running.close()
        self._sites.clear()

    def script(self, reply):
        """Set what the scripted engines reply from now on."""
        tokens = self.tokenizer.encode(reply + _END, add_special_tokens=False).ids
        (self.scratch / "script").write_bytes(array("I", tokens).tobytes())

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def write(self, name, text):
        path = self.new_folder() / name
        path.write_text(text)
        return path

    def run(self, *arguments):
        env = os.environ | {"LORAKEET_ADMIN_TOKEN": ADMIN_TOKEN}
        return run_command(LORAKEET, *arguments, env=env)

    def scripted(self):
        """Return a cluster with an adapter for each template, whose engine takes no time."""
        if "scripted" not in self._sites:
            documents = []
            for name, template in _TEMPLATES.items():
                folder = shutil.copytree(self.adapter, self.new_folder() / name)
                (folder / "chat_template.jinja").write_text(template)
                documents.append(adapter_yaml(name, folder))
            for name, tokenizer in self._own_tokenizers().items():
                folder = shutil.copytree(self.adapter, self.new_folder() / name)
                tokenizer.save(str(folder / "tokenizer.json"))
                shutil.copy(self.tiny / "tokenizer_config.json", folder)
                documents.append(adapter_yaml(name, folder))
            self._sites["scripted"] = self._start_scripted(documents)
        return self._sites["scripted"]

    def fleet(self, adapters):
        """Return a scripted cluster of many tenants, who each have keys and share adapters."""
        if adapters not in self._sites:
            documents = []
            for number in range(adapters):
                tenant = f"team-{number // ADAPTERS_OF_A_TENANT}"
                name = f"{tenant}/adapter-{number}"
                documents.append(adapter_yaml(name, self.adapter, sharedWith=["team-0"]))
                documents.append(key_yaml(f"{tenant}/key-{number}", key=f"hush-{number}"))
            self._sites[adapters] = self._start_scripted(documents, key="hush-0")
        return self._sites[adapters]

    def engine(self, name):
        """Return a cluster in which a real engine runs a tiny random model."""
        if name not in self._sites:
            documents = [
                adapter_yaml(f"lora-{n}", models.make_adapter(self.tiny, self.new_folder(), n))
                for n in range(20)
            ]
            settings = [f"engine={name}", "kv.device.size=256Mi", "slots=4", "maxRank=8"]
            env = {"OMP_WAIT_POLICY": "PASSIVE"} | ONE_THREAD  # Spinning would count as work.
            if name == "vllm":
                settings += [f"vllm.python={PYTHON}", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
                env |= QUICK_ENVIRONMENT
            self._sites[name] = self._start(self.tiny, documents, settings, env)
        return self._sites[name]

    @cached_property
    def tiny(self):
        folder = models.make_model(self.scratch / "tiny")
        config = models.CONFIG | {"max_position_embeddings": ENGINE_CONTEXT}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @cached_property
    def adapter(self):
        return models.make_adapter(self.tiny, self.scratch / "adapter", 0)

    @cached_property
    def _scripted_model(self):
        """This has a real tokenizer. Its weights are never read."""
        folder = shutil.copytree(self.tiny, self.scratch / "scripted")
        self.tokenizer.save(str(folder / "tokenizer.json"))
        config = models.CONFIG | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}
        config["eos_token_id"] = self.tokenizer.token_to_id(_END)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def _own_tokenizers(self):
        """Return one that only adds tokens to the base model's, and one with other merges."""
        described = json.loads(self.tokenizer.to_str())
        added = Tokenizer.from_str(json.dumps(described))
        added.add_tokens([f"<extra_{number}>" for number in range(8)])
        del described["model"]["merges"][-100:]
        return {"added": added, "own": Tokenizer.from_str(json.dumps(described))}

    def _start_scripted(self, documents, key="any"):
        here = Path(__file__).parent
        path = [here / "startup", here.parent, here.parents[1] / "tests"]
        path += filter(None, [os.getenv("PYTHONPATH")])
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "STAND_IN_ENGINE": "0",
            "SWEEP_SCRIPT": str(self.scratch / "script"),
        }
        return self._start(self._scripted_model, documents, ["maxSeqs=256"], env, key)

    def _start(self, model, documents, settings, env, key="any"):
        folder = self.write("all.yaml", "---\n".join(documents)).parent
        options = [f"--set={setting}" for setting in ("servedNames=[base]", *settings)]
        env = env | {"LORAKEET_ADMIN_TOKEN": ADMIN_TOKEN}
        cluster = Cluster(folder, "--model", model, "--agents=1", *options, env=env)
        return Site(self._running.enter_context(cluster), folder, key)
