"""A model may think although its prompt has closed an empty thought for it."""

import pytest

from support.replies import FORMS, KINDS, Model, calls_of, text_of
from support.tool_templates import THINKER


@pytest.mark.parametrize("kind", KINDS)
async def test_a_call_in_a_thought_is_no_call_even_with_thinking_off(kind):
    call = FORMS["hermes"][1]([("unlock", {})])
    model = Model(THINKER, kind)
    chat = await model.chat(functions=[{"name": "unlock"}], variables={"enable_thinking": False})
    choice = chat.read(f"<think>Perhaps {call}</think>No.")
    assert (calls_of(choice), text_of(choice), choice.finish) == ([], "No.", "stop")
    assert calls_of(chat.read(call)) == [("unlock", {})]
