"""The pages for browsers: the playground, and the API's reference. Neither needs the internet."""

from importlib import resources
from pathlib import Path

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, HTMLResponse

from motet.errors import RequestError

router = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in (Path(__file__).parent / "playground").glob("*.*")}
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")


@router.get("/")
async def index() -> FileResponse:
    return await asset("index.html")


@router.get("/playground/{name}")
async def asset(name: str) -> FileResponse:
    if name not in _FILES:
        raise RequestError("not_found", "The playground has no such file.")
    return FileResponse(_FILES[name], headers={"cache-control": "no-cache"})


@router.get("/docs")
async def api_reference() -> HTMLResponse:
    """Serve Swagger UI. Its URLs are relative, so that it works under a proxy's path prefix."""
    script, style = _SWAGGER_FILES
    return get_swagger_ui_html(
        title="motet API",
        openapi_url="./openapi.json",
        swagger_js_url=f"docs/{script}",
        swagger_css_url=f"docs/{style}",
        swagger_favicon_url="playground/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}")
async def api_reference_asset(name: str) -> FileResponse:
    if name not in _SWAGGER_FILES:
        raise RequestError("not_found", "The API's reference has no such file.")
    return FileResponse(str(resources.files("fastapi_offline") / "static" / name))
