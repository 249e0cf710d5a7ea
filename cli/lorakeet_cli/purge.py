"""`lorakeet purge`: begins a purge, waits for its confirmations, and says who has given theirs."""

import json
import time
from contextlib import closing, suppress
from http import HTTPStatus

from lorakeet_cli.services.environment import ADMIN_TOKEN, admin_token
from lorakeet_cli.status.client import AdminPort, refusal_in
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_NAMESPACE, check_label
from lorakeet_core.types import Json

POLL_SECONDS = 0.25
# An error exits with 1, and a mistake in the arguments with 2.
UNCONFIRMED = 3


def run_purge(
    namespace: str, admin_port: int, seconds: float, *, begins: bool, as_json: bool
) -> int:
    """Return the exit status."""
    try:
        check_label(namespace)
    except ValueError as error:
        raise SetupError(f"the namespace {error}") from None
    if admin_token() is None:
        raise SetupError(f"a purge needs the admin token: set {ADMIN_TOKEN} to it")
    deadline = time.monotonic() + seconds
    with closing(AdminPort(admin_port)) as admin:
        report = _ask(admin, "POST" if begins else "GET", namespace)
        while not report["confirmed"] and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            # The purge is saved, so it outlasts a change of leader or a router's restart.
            with suppress(SetupError):
                report = _ask(admin, "GET", namespace)
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["confirmed"] else UNCONFIRMED


def _ask(admin: AdminPort, method: str, namespace: str) -> Json:
    body: Json | None = {} if method == "POST" else None
    status, answer = admin.call(method, f"purges/{namespace}", json=body)
    if status == HTTPStatus.OK and "parties" in answer:
        return answer
    if message := refusal_in(answer):
        raise SetupError(message)
    admin.state()  # This raises a better error if the port is not Lorakeet's.
    raise SetupError(f"the router answered /admin/purges with status {status}")


def _lines(report: Json) -> list[str]:
    namespace = report["namespace"]
    parties = report["parties"]
    names = [" ".join(dict.fromkeys([party["kind"], party["name"]])) for party in parties]
    width = max(map(len, names))
    lines = []
    for name, party in zip(names, parties, strict=True):
        state = "confirmed" if party["confirmed"] else "NOT confirmed"
        lines.append(f"{name:{width}}  {': '.join(filter(None, [state, party['message']]))}")
    if not report["confirmed"]:
        lines.append(
            f"The purge of {namespace} is saved, and the rest do it as soon as they can. "
            f"To look again: lorakeet purge {namespace} --status"
        )
    elif report["known"]:
        began = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(report["time"]))
        why = ", when it had had no key for a day" if report["automatic"] else ""
        lines.append(f"Namespace {namespace} is purged of what it had at {began}{why}.")
    if not report["known"]:
        lines.append(
            f"Lorakeet knows no namespace {namespace}: it has no key and no Adapter. "
            "Only what bears that name is erased, so other tenants lose nothing."
        )
    elif not report["requiresKeys"] and namespace != DEFAULT_NAMESPACE:
        lines.append(
            f"API keys are off, so requests belong to {DEFAULT_NAMESPACE} even if they call "
            f"adapters of {namespace}, and their KV and cached prompts are NOT erased. "
            f"To erase those of every request: lorakeet purge {DEFAULT_NAMESPACE}"
        )
    if count := report["keptAdapters"]:
        lines.append(
            f"Adapters that had not been deleted keep their files, and it has {count}. "
            "To erase those too, delete them and purge again."
        )
    return lines
