"""When a placement changes, the agents it leaves carry on until the new ones have caught up."""

from dataclasses import replace

from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import RevisionId
from lorakeet_operator.planner.model import Agents, Placement


def with_leavers(
    target: Placement,
    previous: Placement,
    revisions: list[RevisionId],
    history: list[str],
    agents: Agents,
) -> Placement:
    def has_history_to_give(agent: str) -> bool:
        own = (digest for digest in history if agents[agent].copies.get(digest))
        return not all(has_tried(agents[holder], d) for d in own for holder in target.holders)

    def is_needed(agent: str, revision: RevisionId) -> bool:
        if agents[agent].holding(revision).level == "absent":
            return False
        levels = [agents[holder].holding(revision).level for holder in target.holders]
        return not levels or "absent" in levels or agent in stopgap_pins(former, revision, agents)

    gone = [agent for agent in previous.agents if agent in agents and agent not in target.holders]
    if not gone:
        return target
    former = replace(target, leaving=tuple(gone))
    needed = (a for a in gone if any(is_needed(a, r) for r in revisions) or has_history_to_give(a))
    return replace(target, leaving=tuple(sorted(needed)))


def has_tried(agent: AgentState, past_digest: str) -> bool:
    return past_digest in agent.copies or not agent.info.keeps_history


def stopgap_pins(placement: Placement, revision: RevisionId, agents: Agents) -> list[str]:
    """The agents that keep a former pin, since a new one is still loading."""
    if all(agents[agent].holding(revision).pinned for agent in placement.pins):
        return []
    others = (agent for agent in placement.agents if agent not in placement.pins)
    return [agent for agent in others if agents[agent].holding(revision).pinned]
