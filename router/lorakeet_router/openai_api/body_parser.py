"""Parses large bodies, in a worker process."""

import re

from lorakeet_core.errors import BadRequest
from lorakeet_router.openai_api.fields import B, parse_body

MAX_CONTAINERS, MAX_VALUES = 200_000, 2_000_000
# One that never closes runs to the end, so that no text is searched twice.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


class BodyParser:
    def parse(self, kind: type[B], data: bytes) -> B:
        structure = _STRING.sub(b"", data)
        if structure.count(b"[") + structure.count(b"{") > MAX_CONTAINERS:
            raise BadRequest(f"the body has over {MAX_CONTAINERS} lists and objects")
        if structure.count(b",") > MAX_VALUES:
            raise BadRequest(f"the body has over {MAX_VALUES} values")
        return parse_body(kind, data)
