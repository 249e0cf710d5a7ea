"""The OpenAPI document of the client port."""

from lorakeet_router.api.openapi import document


def test_properties_are_listed_in_the_order_of_their_declaration():
    schemas = document()["components"]["schemas"]
    assert list(schemas["_JsonSchema"]["properties"]) == ["schema", "name", "description", "strict"]
    assert list(schemas["ClientTool"]["properties"])[-2:] == [
        "cache_control",
        "eager_input_streaming",
    ]
