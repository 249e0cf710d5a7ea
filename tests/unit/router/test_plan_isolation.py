"""What a router learns from one tenant's chats tells nothing to another, who cannot evict it."""

from dataclasses import replace

import pytest

from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from support.replies import Model, renderer_of
from support.tool_templates import HERMES


@pytest.fixture
def trials_of(monkeypatch):
    """Render a tenant's chat, and return how many samples that took."""
    renderer = renderer_of(replace(Model(HERMES).tokenizer))
    render_sample = ChatRenderer.render_sample
    samples = []

    async def counted(*arguments):
        samples.append(arguments)
        return await render_sample(*arguments)

    async def trials_of(tenant, **variables):
        samples.clear()
        own = replace(renderer, scope=replace(renderer.scope, tenant=tenant))
        await own.render(Conversation([{"role": "user", "content": "Hi."}], None, variables))
        return len(samples)

    monkeypatch.setattr(ChatRenderer, "render_sample", counted)
    return trials_of


async def test_a_right_guess_at_anothers_variables_is_no_quicker(trials_of):
    await trials_of("clinic", patient="Ada")
    assert await trials_of("other", patient="Ada") == await trials_of("other", patient="Bob") > 0


async def test_a_tenant_cannot_evict_anothers_plans(trials_of):
    await trials_of("clinic")
    await trials_of("clinic", enable_thinking=False)
    for number in range(300):
        await trials_of("other", number=number)
    assert await trials_of("clinic") == await trials_of("clinic", enable_thinking=False) == 0
