"""Carries a client's own grammar, unread, as the last rule of the grammar that a router writes.

Only the agent's worker converts and checks it, since that may take any amount of time.
"""

import json

CLIENT_RULE = "client"
# Whatever else comes from a client has its line breaks escaped, so it cannot forge this.
_HEAD = f"\n{CLIENT_RULE}: "


def with_client_grammar(lark: str, written: str) -> str:
    return lark + _HEAD + json.dumps(written)


def has_client_grammar(lark: str) -> bool:
    return _HEAD in lark


def split_client_grammar(lark: str) -> tuple[str, str | None]:
    """Return the grammar up to where the client's belongs, and the client's if there is one."""
    outer, head, written = lark.partition(_HEAD)
    return outer + head, json.loads(written) if head else None
