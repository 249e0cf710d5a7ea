"""A planner's world in which the Adapter is a Kubernetes object."""

from lorakeet_operator.kube.events import transitions
from lorakeet_operator.kube.status import parse_adapter, restore_record, status_fields
from support.cluster import source
from support.planning import NAME, World


class Stored(World):
    """The Adapter is a Kubernetes object, whose status is written only on request."""

    def __init__(self, pin_bytes=None):
        super().__init__("xyz", pin_bytes)
        self.saved_candidates = {}
        self.events = []
        metadata = {"namespace": "default", "name": "a", "uid": "u", "resourceVersion": "1"}
        created = {"creationTimestamp": "2026-01-01T00:00:00Z", "generation": 0}
        self.body = {"metadata": metadata | created}

    def edit(self, uri, digest=None, secret=None, **spec):
        self.body["spec"] = {"source": source(uri, None, digest, secret)} | spec
        self.body["metadata"]["generation"] += 1
        self.adapters[NAME] = parse_adapter(self.body).desired

    def store_status(self):
        old = parse_adapter(self.body).status
        new = status_fields(self.records[NAME], self.last.statuses[NAME], old)
        self.body["status"] = new.model_dump(mode="json", by_alias=True, exclude_none=True)
        self.saved_candidates = {NAME: new.candidate_digests}
        self.events += [reason for _, reason, _ in transitions(old, new)]
        return new

    def settle_and_store(self):
        for _ in range(3):
            self.settle()
            status = self.store_status()
        return status

    def change_leader(self):
        self.records = {NAME: restore_record(parse_adapter(self.body))}
