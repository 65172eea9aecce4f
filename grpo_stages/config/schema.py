"""The config's JSON Schema, for editors."""

from typing import Any

from .root import Config


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    for name in ("Model", "Source", "Function"):  # Each may be written as one string.
        schema["$defs"][name]["type"] = ["object", "string"]
    schema["$defs"]["MathAnswerReward"]["required"] = ["kind"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "grpo-flow config"}
