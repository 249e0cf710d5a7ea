"""The OpenAPI document of the client port."""

from lorakeet_router.api.openai.openapi import document


def test_properties_are_listed_in_the_order_of_their_declaration():
    schemas = document()["components"]["schemas"]
    assert list(schemas["_JsonSchema"]["properties"]) == ["schema", "name", "description", "strict"]
    ignored = ["parsed", "cache_control", "provider_specific_fields"]
    assert list(schemas["Message"]["properties"])[-3:] == ignored
