"""The config's JSON Schema, for editors."""

from typing import Any

from .root import Config


def json_schema() -> dict[str, Any]:
    """Return the schema of a config file, with each setting's description on one line."""
    schema = Config.model_json_schema()
    for name in ("Policy", "Model", "Source", "Function"):  # Each may be written as one string.
        schema["$defs"][name]["type"] = ["object", "string"]
    for section in (schema, *schema["$defs"].values()):
        for setting in section.get("properties", {}).values():
            setting["description"] = " ".join(setting.get("description", "").split())  # No line breaks.
    schema["$defs"]["Function"]["properties"]["kind"] = {"const": "function", "description": "Optional."}
    schema["$defs"]["MathAnswerReward"]["required"] = ["kind"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "grpo-flow config"}
