"""The playground's files."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse

from motet.errors import RequestError

router = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in (Path(__file__).parent / "playground").glob("*.*")}


@router.get("/")
async def index() -> FileResponse:
    return await asset("index.html")


@router.get("/playground/{name}")
async def asset(name: str) -> FileResponse:
    if name not in _FILES:
        raise RequestError("not_found", "The playground has no such file.")
    return FileResponse(_FILES[name], headers={"cache-control": "no-cache"})
