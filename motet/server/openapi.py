"""The OpenAPI document: FastAPI's own, with the key added and the 422 responses removed."""

from typing import Any

from fastapi import FastAPI


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for name in ("HTTPValidationError", "ValidationError"):
            schema["components"]["schemas"].pop(name, None)
        for path in schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)  # never sent
                for body in operation.get("requestBody", {}).get("content", {}).values():
                    schema["components"]["schemas"] |= body["schema"].pop("$defs", {})
                if "401" in operation["responses"]:
                    operation["security"] = [{"key": []}, {}]  # a server may have none
        return schema
