import pytest

from lorakeet_core.errors import Unauthorized
from lorakeet_core.protocol.auth import authorization, require_token


def test_the_token_is_accepted():
    require_token({"Authorization": authorization("hush")}, "hush", "an agent")


@pytest.mark.parametrize(
    ("offered", "token"),
    [
        (None, "hush"),
        ("hush", "hush"),
        ("Bearer hush-old", "hush"),
        ("Bearer \udcff", "hush"),
        ("Bearer ", ""),
        ("Bearer None", None),
    ],
)
def test_anything_else_is_refused(offered, token):
    with pytest.raises(Unauthorized, match="the operator accepts calls only"):
        require_token({"Authorization": offered} if offered else {}, token, "the operator")
