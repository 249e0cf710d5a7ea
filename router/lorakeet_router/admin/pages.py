"""The dashboard's files. They hold no data, so they need no token."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

FOLDER = Path(__file__).parent.with_name("ui")
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Or an upgrade would leave a browser with files of two releases.
    "cache-control": "no-cache",
}


def add_pages(app: FastAPI) -> None:
    files = StaticFiles(directory=FOLDER, check_dir=False)

    async def page(request: Request) -> Response:
        name = request.path_params.get("name") or "index.html"
        response = await files.get_response(name, request.scope)
        response.headers.update(_HEADERS)
        return response

    app.add_route("/", lambda _: RedirectResponse("/ui"))
    app.add_route("/ui", page)
    app.add_route("/ui/{name:path}", page)
